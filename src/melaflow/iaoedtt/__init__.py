"""The second paper's method: Gabor, U-Net, ResNet50 with an elastic net, and an AOA-tuned GRU."""
