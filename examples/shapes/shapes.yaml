source: .
ds_dir: data/shapes
scene_cls: scenes.Shapes
scene_kwargs: {resolution: [320, 240], n_objects: [3, 7]}
n_chunks: 8
n_frames_per_chunk: 10
train_ratio: 0.9
resources: {gpus: 0}   # PyBullet's TinyRenderer draws on the CPU
