# Minutes on a CPU.
batch_size: 32
views: 2
covd_backbones: [resnest14d.gluon_in1k]
covd_max_size: 128
covd_epochs: 8
unet_size: 96
unet_epochs: 2
resnet_size: 96
resnet_epochs: 4
aoa_evaluations: 36
