# The CovD paper's protocol. Its split by image puts lesions on both sides.
methods: [covd]
covd_backbones: [resnest50d.in1k]
split_by: image
targets: binary
freeze_first_layers: false
views: 1
calibrate: false
