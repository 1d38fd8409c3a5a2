// Comes ahead of CUDA's runtime, where the launch of an extension's kernel would fail without a word.
// It is loaded before torch, so it must bring in no C++ library of its own.
extern "C" {

void (*fastci_on_launch)();

int __cudaPushCallConfiguration() { return fastci_on_launch(), 0; }  // kernel<<<...>>>
int cudaLaunchKernel() { return fastci_on_launch(), 0; }
int cudaLaunchKernelExC() { return fastci_on_launch(), 0; }
int cudaLaunchCooperativeKernel() { return fastci_on_launch(), 0; }
}
