name: segment
source: .
trainer: segment.Segmenter
params: {ds_dir: data/shapes, epochs: 10, batch_size: 8}
ddp: {ranks: 2}
