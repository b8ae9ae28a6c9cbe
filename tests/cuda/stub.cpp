// Takes the place of the CUDA driver and runtime, cuBLAS, cuDNN and NCCL. It runs no kernel, and logs what is issued.
// Device memory is host memory. Every function that isn't defined here returns success: see stub.py.
#include <dlfcn.h>
#include <driver_types.h>
#include <elf.h>
#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <initializer_list>
#include <map>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

namespace {

using Handle = uintptr_t;
using Lock = std::lock_guard<std::mutex>;
constexpr int DEVICES = 8, CUDA_VERSION = 13000, ARCHITECTURE = 80, NOT_SUPPORTED = 801;
constexpr size_t MEMORY = size_t{80} << 30;

struct Block { size_t bytes; bool pinned; };
struct Range { const void* start; size_t bytes; };

struct State {
    std::mutex mutex;
    std::string log;
    std::atomic<bool> logging{false};
    std::atomic<long> entries{0};
    std::atomic<Handle> handles{1 << 12};
    std::map<Handle, Block> blocks;
    std::unordered_map<const void*, const char*> kernel_names;
};

// Libraries call in from their static constructors and destructors.
State& state() {
    static State* only = new State;
    return *only;
}

thread_local int current_device = 0;
thread_local Handle configured_stream = 0;

int make(Handle* handle) { return *handle = state().handles++, 0; }

// One line of JSON, which is logged as it goes out of scope.
class Entry {
  public:
    explicit Entry(const char* kind) : on_(state().logging) {
        if (on_) text_ = std::string("{\"kind\":\"") + kind + "\",\"thread\":" + std::to_string(pthread_self());
    }
    ~Entry() {
        if (!on_) return;
        Lock lock(state().mutex);
        state().log += text_ + "}\n";
        state().entries++;
    }
    Entry& number(const char* key, Handle value) { return on_ ? field(key, std::to_string(value)) : *this; }
    Entry& text(const char* key, const char* value) { return on_ ? field(key, '"' + std::string(value) + '"') : *this; }
    Entry& ranges(const char* key, std::initializer_list<Range> all) { return ranges(key, all.begin(), all.end()); }
    Entry& ranges(const char* key, const Range* first, const Range* last) {
        if (!on_) return *this;
        std::string list;
        for (; first != last; ++first) {
            list += (list.empty() ? "[" : ",[") + std::to_string(Handle(first->start));
            list += ',' + std::to_string(first->bytes) + ']';
        }
        return field(key, '[' + list + ']');
    }

  private:
    Entry& field(const char* key, const std::string& value) {
        text_ += std::string(",\"") + key + "\":" + value;
        return *this;
    }
    bool on_;
    std::string text_;
};

int allocate(void** pointer, size_t bytes, bool pinned) {
    *pointer = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
    Lock lock(state().mutex);
    state().blocks[Handle(*pointer)] = {bytes, pinned};
    return 0;
}

int release(void* pointer) {
    Lock lock(state().mutex);
    if (auto block = state().blocks.extract(Handle(pointer))) munmap(pointer, block.mapped().bytes + 1);
    return 0;
}

cudaMemoryType memory_type(const void* pointer) {
    Lock lock(state().mutex);
    auto after = state().blocks.upper_bound(Handle(pointer));
    if (after == state().blocks.begin()) return cudaMemoryTypeUnregistered;
    auto [start, block] = *--after;
    if (Handle(pointer) >= start + block.bytes) return cudaMemoryTypeUnregistered;
    return block.pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
}

int launch(const void* function, Handle stream) {
    if (!state().logging) return 0;
    const char* name;
    {
        Lock lock(state().mutex);
        name = state().kernel_names[function];
    }
    Entry("kernel").text("name", name ? name : "").number("stream", stream);
    return 0;
}

// A kernel that was compiled at run time, by NVRTC or Triton. Its cubin says what its parameters are.
struct Kernel {
    struct Parameter { size_t bytes; bool is_pointer; };
    std::string name;
    std::map<int, Parameter> parameters;
};
using Module = std::map<std::string, Kernel>;

template <typename T>
T read_at(const char* bytes) {
    T value;
    return memcpy(&value, bytes, sizeof value), value;
}

Module* parse_cubin(const char* image) {
    constexpr char SIZED_FORMAT = 4, PARAMETER_ATTRIBUTE = 0x17;
    const std::string prefix = ".nv.info.";
    auto* module = new Module;
    if (memcmp(image, ELFMAG, SELFMAG)) return module;
    auto header = read_at<Elf64_Ehdr>(image);
    auto section = [&](int index) { return read_at<Elf64_Shdr>(image + header.e_shoff + index * header.e_shentsize); };
    for (int index = 0; index < header.e_shnum; ++index) {
        std::string name = image + section(header.e_shstrndx).sh_offset + section(index).sh_name;
        if (name.rfind(prefix, 0)) continue;
        Kernel& kernel = (*module)[name.substr(prefix.size())];
        const char* attribute = image + section(index).sh_offset;
        for (const char* end = attribute + section(index).sh_size; attribute < end;) {
            if (attribute[1] == PARAMETER_ATTRIBUTE) {
                auto flags = read_at<uint32_t>(attribute + 12);  // the size, and the address space that it points to
                kernel.parameters[read_at<uint16_t>(attribute + 8)] = {flags >> 18, (flags >> 8 & 15) != 0};
            }
            attribute += 4 + (attribute[0] == SIZED_FORMAT ? read_at<uint16_t>(attribute + 2) : 0);
        }
    }
    return module;
}

int launch_compiled(const Kernel& kernel, Handle stream, char** arguments) {
    if (!state().logging) return 0;
    std::string hex;
    std::vector<Range> pointers;
    for (auto [position, parameter] : kernel.parameters) {
        if (parameter.is_pointer) pointers.push_back({read_at<void*>(arguments[position]), 1});
        for (size_t index = 0; index < parameter.bytes; ++index) {
            for (int shift : {4, 0}) hex += "0123456789abcdef"[arguments[position][index] >> shift & 15];
        }
    }
    Entry("kernel").text("name", kernel.name.c_str()).number("stream", stream).text("arguments", hex.c_str())
        .ranges("pointers", pointers.data(), pointers.data() + pointers.size());
    return 0;
}

int matmul(Handle stream, const void* a, const void* b, const void* c) {
    Entry("kernel").text("name", "gemm").number("stream", stream).ranges("pointers", {{a, 1}, {b, 1}, {c, 1}});
    return 0;
}

struct Library { Handle stream; };  // a handle of cuBLAS or cuDNN
struct Communicator { int size, rank; };
struct UniqueId { char bytes[128]; };

size_t nccl_bytes(size_t count, int type) {
    constexpr size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return count * SIZES[type];
}

int collective(const char* name, Range sent, Range received, Communicator* communicator, Handle stream) {
    Entry("collective").text("name", name).number("stream", stream).number("communicator", Handle(communicator))
        .number("ranks", communicator->size).ranges("reads", {sent}).ranges("writes", {received});
    return 0;
}

cudaDeviceProp an_a100() {
    cudaDeviceProp gpu{};
    strcpy(gpu.name, "NVIDIA A100 (stub)");
    gpu.major = ARCHITECTURE / 10;
    gpu.totalGlobalMem = MEMORY;
    gpu.multiProcessorCount = 108;
    gpu.warpSize = gpu.maxBlocksPerMultiProcessor = 32;
    gpu.maxThreadsPerMultiProcessor = 2048;
    gpu.maxThreadsPerBlock = gpu.maxThreadsDim[0] = gpu.maxThreadsDim[1] = 1024;
    gpu.maxThreadsDim[2] = 64;
    gpu.maxGridSize[0] = INT32_MAX;
    gpu.maxGridSize[1] = gpu.maxGridSize[2] = UINT16_MAX;
    gpu.regsPerBlock = gpu.regsPerMultiprocessor = 64 << 10;
    gpu.sharedMemPerBlock = 48 << 10;
    gpu.sharedMemPerBlockOptin = 163 << 10;
    gpu.sharedMemPerMultiprocessor = 164 << 10;
    gpu.l2CacheSize = 40 << 20;
    return gpu;
}

int attribute_of(const cudaDeviceProp& gpu, int attribute) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: return gpu.major;
        case cudaDevAttrComputeCapabilityMinor: return gpu.minor;
        case cudaDevAttrMultiProcessorCount: return gpu.multiProcessorCount;
        case cudaDevAttrWarpSize: return gpu.warpSize;
        case cudaDevAttrMaxThreadsPerBlock: return gpu.maxThreadsPerBlock;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return gpu.maxThreadsPerMultiProcessor;
        case cudaDevAttrMaxGridDimX: return gpu.maxGridSize[0];
        case cudaDevAttrMaxGridDimY: return gpu.maxGridSize[1];
        case cudaDevAttrMaxRegistersPerBlock: return gpu.regsPerBlock;
        case cudaDevAttrMaxSharedMemoryPerBlock: return gpu.sharedMemPerBlock;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return gpu.sharedMemPerBlockOptin;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return gpu.sharedMemPerMultiprocessor;
        default: return 1;
    }
}

int succeed() { return 0; }

// cuDNN's answer to which algorithm a convolution should take.
int one_algorithm(int* count, void* results) {
    struct Performance { int algorithm, status; float time; size_t memory; int is_deterministic, math, reserved[3]; };
    *static_cast<Performance*>(results) = {0, 0, 1, 0, 1, 0, {}};
    return *count = 1, 0;
}

}  // namespace

extern "C" {

// For the tests.

void stub_start_log() {
    Lock lock(state().mutex);
    state().log.clear();
    state().entries = 0;
    state().logging = true;
}
const char* stub_stop_log() {
    Lock lock(state().mutex);
    return state().logging = false, state().log.c_str();
}
long stub_log_length() { return state().entries; }
void stub_log_host_work() { Entry("host"); }

// Devices.

int cudaGetDeviceCount(int* count) { return *count = DEVICES, 0; }
int cudaGetDevice(int* device) { return *device = current_device, 0; }
int cudaSetDevice(int device) { return current_device = device, 0; }
int cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, 0; }
int cudaRuntimeGetVersion(int* version) { return *version = CUDA_VERSION, 0; }
int cudaGetDeviceProperties(cudaDeviceProp* gpu) { return *gpu = an_a100(), 0; }
int cudaDeviceGetAttribute(int* value, int attribute) { return *value = attribute_of(an_a100(), attribute), 0; }
const char* cudaGetErrorString() { return "an error of the stub driver"; }
const char* cudaGetErrorName() { return "cudaErrorStub"; }

int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
int cuDeviceGetCount(int* count) { return cudaGetDeviceCount(count); }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int* value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }
int cuCtxGetDevice(int* device) { return cudaGetDevice(device); }
int cuCtxGetCurrent(Handle* context) { return *context = 1, 0; }
int cuDevicePrimaryCtxRetain(Handle* context) { return cuCtxGetCurrent(context); }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) { return *flags = 0, *is_active = 1, 0; }
int cuGetExportTable() { return NOT_SUPPORTED; }  // So a library with a runtime of its own fails, and doesn't crash.

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!strcmp(name, "cuGetProcAddress")) *function = reinterpret_cast<void*>(cuGetProcAddress_v2);
    if (!*function) *function = reinterpret_cast<void*>(succeed);
    if (status) *status = 0;
    return 0;
}
int cudaGetDriverEntryPointByVersion(const char* name, void** function, int version, uint64_t flags, int* status) {
    return cuGetProcAddress_v2(name, function, version, flags, status);
}

// Memory.

int cudaMalloc(void** pointer, size_t bytes) { return allocate(pointer, bytes, false); }
int cudaHostAlloc(void** pointer, size_t bytes) { return allocate(pointer, bytes, true); }
int cudaFree(void* pointer) { return Entry("sync"), release(pointer); }
int cudaFreeHost(void* pointer) { return cudaFree(pointer); }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = MEMORY, 0; }
int cuPointerGetAttribute(void** address, int, void* pointer) { return *address = pointer, 0; }
int cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* pointer) {
    *attributes = {};
    return attributes->type = memory_type(pointer), 0;
}

int cudaMemsetAsync(void* target, int, size_t bytes, Handle stream) {
    Entry("copy").text("name", "memset").number("stream", stream).ranges("writes", {{target, bytes}});
    return 0;
}

int cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind, Handle stream) {
    if (kind == cudaMemcpyDeviceToHost && bytes <= 8) {
        memset(target, bytes == 1, bytes);  // No kernel has made this scalar. A flag reads as true, and a number as 0.
    } else if (kind != cudaMemcpyDeviceToDevice && target && source) {
        memmove(target, source, bytes);
    }
    if (!state().logging) return 0;
    // The driver is done with pageable memory when it returns, for which a copy to the host must wait.
    auto queued = [&](const void* start) { return Range{start, !start || memory_type(start) ? bytes : 0}; };
    Entry("copy").text("name", "memcpy").number("stream", stream)
        .ranges("reads", {queued(source)}).ranges("writes", {queued(target)});
    if (!memory_type(target)) Entry("sync").number("stream", stream);
    return 0;
}

// Streams and events. While it logs, the device is as far behind as it may be.

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, 0; }
int cudaStreamCreateWithFlags(Handle* stream) { return make(stream); }
int cudaStreamCreateWithPriority(Handle* stream) { return make(stream); }
int cudaStreamIsCapturing(Handle, int* status) { return *status = cudaStreamCaptureStatusNone, 0; }
int cudaStreamGetCaptureInfo(Handle stream, int* status) { return cudaStreamIsCapturing(stream, status); }
int cudaEventCreate(Handle* event) { return make(event); }
int cudaEventCreateWithFlags(Handle* event) { return make(event); }
int cudaEventElapsedTime(float* milliseconds) { return *milliseconds = 1, 0; }
int cudaEventQuery() { return state().logging ? cudaErrorNotReady : 0; }
int cudaEventRecord(Handle event, Handle stream) {
    return Entry("record").number("event", event).number("stream", stream), 0;
}
int cudaEventRecordWithFlags(Handle event, Handle stream) { return cudaEventRecord(event, stream); }
int cudaStreamWaitEvent(Handle stream, Handle event) {
    return Entry("wait").number("event", event).number("stream", stream), 0;
}
int cudaEventSynchronize(Handle event) { return Entry("sync").number("event", event), 0; }
int cudaStreamSynchronize(Handle stream) { return Entry("sync").number("stream", stream), 0; }
int cudaDeviceSynchronize() { return Entry("sync"), 0; }

// Kernels that are built into torch.

void** __cudaRegisterFatBinary() {
    static void* binary;
    return &binary;
}
void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
    Lock lock(state().mutex);
    state().kernel_names[function] = name;
}
int __cudaPushCallConfiguration(dim3, dim3, size_t, Handle stream) { return configured_stream = stream, 0; }
int __cudaPopCallConfiguration(dim3*, dim3*, size_t*, Handle* stream) { return *stream = configured_stream, 0; }
int __cudaGetKernel(const void** kernel, const void* function) { return *kernel = function, 0; }
int cudaLaunchKernel(const void* function, dim3, dim3, void**, size_t, Handle stream) { return launch(function, stream); }
int __cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, Handle stream) { return launch(kernel, stream); }
int cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* function) {
    return launch(function, Handle(how->stream));
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { return *blocks = 1, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return *blocks = 1, 0; }
int cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
    *attributes = {};
    attributes->maxThreadsPerBlock = 1024;
    attributes->numRegs = 32;
    return attributes->binaryVersion = attributes->ptxVersion = ARCHITECTURE, 0;
}

// Kernels that are compiled at run time.

int cuModuleLoadData(Module** module, const char* image) { return *module = parse_cubin(image), 0; }
int cuModuleLoad(Module** module, const char* path) {
    FILE* file = fopen(path, "rb");
    if (!file) return cudaErrorFileNotFound;
    std::string image;
    for (int byte; (byte = getc(file)) != EOF;) image += char(byte);
    return fclose(file), cuModuleLoadData(module, image.c_str());
}
int cuModuleGetFunction(Kernel** kernel, Module* module, const char* name) {
    *kernel = &(*module)[name];
    return (*kernel)->name = name, 0;
}
int cuFuncGetAttribute(int* value, int attribute) {
    constexpr int MOST_THREADS = 0, REGISTERS = 4;
    return *value = attribute == MOST_THREADS ? 1024 : attribute == REGISTERS ? 32 : 0, 0;
}
int cuLaunchKernel(Kernel* kernel, int, int, int, int, int, int, int, Handle stream, char** arguments) {
    return launch_compiled(*kernel, stream, arguments);
}
struct LaunchConfiguration { unsigned grid[3], block[3], shared_bytes; Handle stream; };
int cuLaunchKernelEx(const LaunchConfiguration* how, Kernel* kernel, char** arguments) {
    return launch_compiled(*kernel, how->stream, arguments);
}

// cuBLAS.

#define OPERAND(name) const void *name, int, int
#define BATCHED(name) OPERAND(name), long
#define TYPED(name) const void *name, int
#define PRODUCT Library *handle, int, int, int, int, int, const void *
int cublasCreate_v2(Library** handle) { return *handle = new Library{}, 0; }
int cublasLtCreate(Library** handle) { return cublasCreate_v2(handle); }
int cublasSetStream_v2(Library* handle, Handle stream) { return handle->stream = stream, 0; }
int cublasGemmEx(PRODUCT, OPERAND(a), OPERAND(b), const void*, OPERAND(c)) { return matmul(handle->stream, a, b, c); }
int cublasSgemm_v2(PRODUCT, TYPED(a), TYPED(b), const void*, TYPED(c)) { return matmul(handle->stream, a, b, c); }
int cublasGemmStridedBatchedEx(PRODUCT, BATCHED(a), BATCHED(b), const void*, BATCHED(c)) {
    return matmul(handle->stream, a, b, c);
}
int cublasSgemmStridedBatched(PRODUCT, TYPED(a), long, TYPED(b), long, const void*, TYPED(c)) {
    return matmul(handle->stream, a, b, c);
}
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* count) {
    return *count = 1, 0;
}
int cublasLtMatmul(void*, void*, void*, void* a, void*, void* b, void*, void*, void*, void*, void* d, void*, void*, void*,
                   size_t, Handle stream) {
    return matmul(stream, a, b, d);
}

// cuDNN's convolutions and batch norm. Its attention and its RNNs need the real library.

int cudnnCreate(Library** handle) { return cublasCreate_v2(handle); }
int cudnnSetStream(Library* handle, Handle stream) { return handle->stream = stream, 0; }
#define CUDNN_KERNEL(function) \
    int function(Library* handle) { return Entry("kernel").text("name", #function).number("stream", handle->stream), 0; }
CUDNN_KERNEL(cudnnConvolutionForward)
CUDNN_KERNEL(cudnnConvolutionBackwardData)
CUDNN_KERNEL(cudnnConvolutionBackwardFilter)
CUDNN_KERNEL(cudnnBatchNormalizationForwardInference)
CUDNN_KERNEL(cudnnBatchNormalizationForwardTrainingEx)
CUDNN_KERNEL(cudnnBatchNormalizationBackwardEx)
#define CUDNN_CHOICE(pass)                                                                                      \
    int cudnnGetConvolution##pass##Algorithm_v7(void*, void*, void*, void*, void*, int, int* count, void* results) { \
        return one_algorithm(count, results);                                                                   \
    }
CUDNN_CHOICE(Forward)
CUDNN_CHOICE(BackwardData)
CUDNN_CHOICE(BackwardFilter)
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void*, int, int, void*, void*, void*, void*, void*,
                                                             size_t* bytes) {
    return *bytes = 0, 0;
}
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void*, int, int, void*, void*, void*, void*, void*, void*, void*,
                                                      size_t* bytes) {
    return *bytes = 0, 0;
}
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void*, int, int, void*, void*, size_t* bytes) {
    return *bytes = 0, 0;
}

// NCCL. No rank ever waits for another.

int ncclCommInitRank(Communicator** made, int size, UniqueId, int rank) { return *made = new Communicator{size, rank}, 0; }
int ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank) {
    return ncclCommInitRank(made, size, id, rank);
}
int ncclCommInitRankScalable(Communicator** made, int size, int rank) { return ncclCommInitRank(made, size, {}, rank); }
int ncclCommCount(Communicator* of, int* size) { return *size = of->size, 0; }
int ncclCommUserRank(Communicator* of, int* rank) { return *rank = of->rank, 0; }
int ncclCommGetAsyncError(Communicator*, int* error) { return *error = 0, 0; }
int ncclAllGather(void* sent, void* received, size_t count, int type, Communicator* on, Handle stream) {
    size_t bytes = nccl_bytes(count, type);
    return collective("all_gather", {sent, bytes}, {received, bytes * on->size}, on, stream);
}
int ncclReduceScatter(void* sent, void* received, size_t count, int type, int, Communicator* on, Handle stream) {
    size_t bytes = nccl_bytes(count, type);
    return collective("reduce_scatter", {sent, bytes * on->size}, {received, bytes}, on, stream);
}
int ncclAllReduce(void* sent, void* received, size_t count, int type, int, Communicator* on, Handle stream) {
    return collective("all_reduce", {sent, nccl_bytes(count, type)}, {received, nccl_bytes(count, type)}, on, stream);
}
int ncclBcast(void* data, size_t count, int type, int, Communicator* on, Handle stream) {
    return collective("broadcast", {data, nccl_bytes(count, type)}, {data, nccl_bytes(count, type)}, on, stream);
}
int ncclSend(void* sent, size_t count, int type, int, Communicator* on, Handle stream) {
    return collective("send", {sent, nccl_bytes(count, type)}, {}, on, stream);
}
int ncclRecv(void* received, size_t count, int type, int, Communicator* on, Handle stream) {
    return collective("receive", {}, {received, nccl_bytes(count, type)}, on, stream);
}
int ncclAlltoAll(void* sent, void* received, size_t count, int type, Communicator* on, Handle stream) {
    size_t bytes = nccl_bytes(count, type) * on->size;
    return collective("all_to_all", {sent, bytes}, {received, bytes}, on, stream);
}

}  // extern "C"
