name: noisy-labels
source: .
command: python train.py --method {method} --dataset {dataset} --lr {lr} --seed {seed}
grid:
  method: [ce, mixup, gce]
  lr: [1e-3, 3e-3, 1e-2, 3e-2]
datasets: [digits, wine, cancer]
seeds: [1, 2, 3, 4, 5]
metrics:
  val: {text: "val acc: {}%", step: "epoch {}", keep: max}
  test: {text: "test acc: {}%", step: "epoch {}", at: val}  # at the epoch with the best val
maximize: val
