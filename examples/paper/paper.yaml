output: generated
runs: [noisy-labels]
rename:
  method: Loss
  ce: Cross-entropy
  mixup: Mixup
  gce: GCE
  dataset: Dataset
  digits: Digits
  wine: Wine
  cancer: Cancer
  average: Average
  lr: learning rate
  val: validation accuracy
  test: test accuracy

tables:
  main: {rows: method, columns: dataset, select: val, metric: test, against: ce, paired: true, digits: 1}

figures:
  curves: {metric: val, by: method, panels: dataset, select: val, spread: sem,
           width: 6.5, height: 1.9, xlabel: Epoch, ylabel: Val. accuracy (%)}

numbers:
  seeds: {table: main, where: {method: ce}, show: n}
  ceMean: {table: main, where: {method: ce}}
  mixupMean: {table: main, where: {method: mixup}}
  gceMean: {table: main, where: {method: gce}}
  gceGain: {table: main, where: {method: gce}, show: difference}
  gceLow: {table: main, where: {method: gce}, show: low}
  gceHigh: {table: main, where: {method: gce}, show: high}
  digitsGain: {table: main, where: {method: gce, dataset: digits}, show: difference}
  digitsP: {table: main, where: {method: gce, dataset: digits}, show: p_adjusted}
  digitsRate: {table: main, where: {method: gce, dataset: digits}, chosen: lr}
