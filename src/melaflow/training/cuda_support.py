"""What torch's CUDA builds require, by major CUDA version. `doctor` reads it without torch."""

# Later minor versions of CUDA run on the same driver.
MIN_DRIVER_VERSIONS = {12: 525, 13: 580}
# CUDA 13 dropped the architectures of the P100 and the V100, among others.
MIN_COMPUTE_CAPABILITIES = {12: (5, 0), 13: (7, 5)}
CUDA_12_INDEX_URL = "https://download.pytorch.org/whl/cu126"
