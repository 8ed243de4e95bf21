# Generated data, and no download.
weights: none
image_size: 64
batch_size: 16
views: 1
covd_backbones: [resnest14d.gluon_in1k]
covd_epochs: 6
unet_size: 64
unet_epochs: 5
resnet_size: 64
resnet_epochs: 6
aoa_evaluations: 12
