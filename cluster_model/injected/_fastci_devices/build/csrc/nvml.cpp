// Stands in for libnvidia-ml, through which Ray, pynvml and others find GPUs without torch.
// `compiler.py` defines the capitals from `device_properties.py`. A device's handle is its index plus one.
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

enum Status { success, invalid_argument = 2, not_supported, not_found = 6, insufficient_size };

unsigned gpus() {
  auto count = getenv("FASTCI_GPUS");
  return count ? atoi(count) : 0;
}

struct Model {
  int major = 0, minor = 0;
  unsigned long long memory = 0;
  char name[96] = "";

  Model() {
    if (auto text = getenv("FASTCI_NVML")) sscanf(text, "%d %d %llu %95[^\n]", &major, &minor, &memory, name);
  }
};

template <class T, class Value>
Status give(T* place, Value value) {
  *place = value;
  return success;
}

template <class... Values>
Status print(char* text, unsigned size, const char* format, Values... values) {
  return unsigned(snprintf(text, size, format, values...)) < size ? success : insufficient_size;
}

using Device = size_t;
using Bytes = unsigned long long;

}  // namespace

extern "C" {

Status nvmlInit() { return success; }
Status nvmlInit_v2() { return success; }
Status nvmlInitWithFlags(unsigned) { return success; }
Status nvmlShutdown() { return success; }
const char* nvmlErrorString(Status) { return "This needs a real GPU"; }
Status nvmlSystemGetDriverVersion(char* text, unsigned size) { return print(text, size, "%s", DRIVER_VERSION); }
Status nvmlSystemGetCudaDriverVersion(int* version) { return give(version, CUDA_VERSION); }
Status nvmlSystemGetCudaDriverVersion_v2(int* version) { return give(version, CUDA_VERSION); }

Status nvmlDeviceGetCount(unsigned* count) { return give(count, gpus()); }
Status nvmlDeviceGetCount_v2(unsigned* count) { return give(count, gpus()); }
Status nvmlDeviceGetHandleByIndex(unsigned index, Device* device) {
  return index < gpus() ? give(device, index + 1) : invalid_argument;
}
Status nvmlDeviceGetHandleByIndex_v2(unsigned index, Device* device) { return nvmlDeviceGetHandleByIndex(index, device); }
Status nvmlDeviceGetHandleByUUID(const char* uuid, Device* device) {
  unsigned index;
  return sscanf(uuid, UUID_FORMAT, &index) == 1 && index < gpus() ? give(device, index + 1) : not_found;
}

Status nvmlDeviceGetIndex(Device device, unsigned* index) { return give(index, device - 1); }
Status nvmlDeviceGetMinorNumber(Device device, unsigned* number) { return give(number, device - 1); }
Status nvmlDeviceGetName(Device, char* text, unsigned size) { return print(text, size, "%s", Model().name); }
Status nvmlDeviceGetUUID(Device device, char* text, unsigned size) {
  return print(text, size, UUID_FORMAT, unsigned(device - 1));
}
Status nvmlDeviceGetCudaComputeCapability(Device, int* major, int* minor) {
  return give(major, Model().major), give(minor, Model().minor);
}

struct Pci {
  char short_name[16];
  unsigned domain, bus, device, model, subsystem;
  char name[32];
};
Status nvmlDeviceGetPciInfo_v3(Device device, Pci* pci) {
  *pci = {.bus = unsigned(device)};
  print(pci->short_name, sizeof pci->short_name, BUS_FORMAT + 4, pci->bus);
  return print(pci->name, sizeof pci->name, BUS_FORMAT, pci->bus);
}

// Memory is counted in each process, so from outside a GPU always looks idle.
struct Memory {
  Bytes total, free, used;
};
struct MemoryV2 {
  unsigned version;
  Bytes total, reserved, free, used;
};
struct Load {
  unsigned gpu, memory;
};
Status nvmlDeviceGetMemoryInfo(Device, Memory* memory) { return give(memory, Memory{Model().memory, Model().memory}); }
Status nvmlDeviceGetMemoryInfo_v2(Device, MemoryV2* memory) {
  return give(memory, MemoryV2{memory->version, Model().memory, 0, Model().memory});
}
Status nvmlDeviceGetUtilizationRates(Device, Load* load) { return give(load, Load{}); }
Status nvmlDeviceGetComputeRunningProcesses_v3(Device, unsigned* count, void*) { return give(count, 0); }
Status nvmlDeviceGetGraphicsRunningProcesses_v3(Device, unsigned* count, void*) { return give(count, 0); }

Status nvmlDeviceGetClockInfo() { return not_supported; }
Status nvmlDeviceGetMigMode() { return not_supported; }
Status nvmlDeviceGetPowerUsage() { return not_supported; }
Status nvmlDeviceGetTemperature() { return not_supported; }
}
