# The IAOEDTT-MC paper's protocol: 70/30 by image, with validation taken out of the 70.
methods: [iaoedtt]
split_by: image
split_fractions: [0.56, 0.14, 0.3]
targets: binary
freeze_first_layers: false
views: 1
calibrate: false
