name: cached_shapes
source: .
function: polygons.train
params: {epochs: 12}
