// Runs CUDA kernels on the CPU: each thread of a block is a fiber, and blocks run one after another.
// It proves a kernel's logic. It cannot show races between blocks, device rounding or speed.
#pragma once
#define CUDA_ON_CPU
#undef _FORTIFY_SOURCE  // its checked longjmp refuses to change stacks
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 { unsigned x = 1, y = 1, z = 1; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace cpu {

enum State { RUNNING, AT_BLOCK_BARRIER, AT_WARP_BARRIER, DONE };
constexpr size_t STACK_BYTES = 64 << 10;

struct Fiber {
    jmp_buf resume;
    State state;
    unsigned mask;
    uint64_t offered, shared;
    std::unique_ptr<char[]> stack;
};

inline Fiber fibers[1024];
inline jmp_buf scheduler;
inline unsigned current;
inline std::function<void()> kernel;

__attribute__((noinline)) inline void yield(State state) {
    fibers[current].state = state;
    if (!_setjmp(fibers[current].resume)) _longjmp(scheduler, 1);
}

// A fiber is made once and then jumped to, which unlike swapcontext needs no system call.
__attribute__((noinline)) inline void enter(Fiber& fiber) {
    if (_setjmp(scheduler)) return;
    if (fiber.stack) _longjmp(fiber.resume, 1);
    fiber.stack.reset(new char[STACK_BYTES]);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack.get();
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, +[] { for (;; yield(DONE)) kernel(); }, 0);
    setcontext(&context);
}

inline void meet_warp(unsigned mask, uint64_t value) {
    fibers[current].mask = mask;
    fibers[current].offered = value;
    yield(AT_WARP_BARRIER);
}

inline uint64_t from_lane(unsigned lane) { return fibers[(current & ~31u) + lane].shared; }

template <class T> T shuffle(unsigned mask, T value, unsigned lane) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    meet_warp(mask, bits);
    if (lane < 32) memcpy(&value, &(bits = from_lane(lane)), sizeof value);
    return value;
}

inline bool release_warps(unsigned threads) {
    bool released = false;
    for (unsigned thread = 0; thread < threads; thread++) {
        if (fibers[thread].state != AT_WARP_BARRIER) continue;
        Fiber* warp = fibers + (thread & ~31u);
        unsigned mask = fibers[thread].mask, lanes = std::min(32u, threads - (thread & ~31u));
        auto waits = [&](unsigned lane) { return lane < lanes && warp[lane].state == AT_WARP_BARRIER && warp[lane].mask == mask; };
        bool all = true;
        for (unsigned lane = 0; lane < lanes; lane++)
            if (mask >> lane & 1) all &= waits(lane) || warp[lane].state == DONE;
        for (unsigned lane = 0; all && lane < 32; lane++) {
            if (!(mask >> lane & 1)) continue;
            warp[lane].shared = waits(lane) ? warp[lane].offered : 0;
            if (waits(lane)) warp[lane].state = RUNNING, released = true;
        }
    }
    return released;
}

// Returns 0, or 1 on deadlock. Run with both thread orders to expose a missing barrier.
inline int launch(dim3 grid, dim3 block, bool reverse, std::function<void()> body) {
    gridDim = grid, blockDim = block, kernel = body;
    unsigned threads = block.x * block.y * block.z;
    for (unsigned index = 0; index < grid.x * grid.y * grid.z; index++) {
        blockIdx = {index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y};
        for (unsigned thread = 0; thread < threads; thread++) fibers[thread].state = RUNNING;
        for (;;) {
            for (unsigned turn = 0; turn < threads; turn++) {
                current = reverse ? threads - 1 - turn : turn;
                if (fibers[current].state != RUNNING) continue;
                threadIdx = {current % block.x, current / block.x % block.y, current / block.x / block.y};
                enter(fibers[current]);
            }
            if (release_warps(threads)) continue;
            unsigned count[4] = {};
            for (unsigned thread = 0; thread < threads; thread++) count[fibers[thread].state]++;
            if (count[DONE] == threads) break;
            if (count[AT_WARP_BARRIER]) {
                for (Fiber& fiber : fibers) fiber.stack.reset();
                return 1;
            }
            for (unsigned thread = 0; thread < threads; thread++)
                if (fibers[thread].state == AT_BLOCK_BARRIER) fibers[thread].state = RUNNING;
        }
    }
    return 0;
}

template <class... Parameters, size_t... Index>
void call(void (*function)(Parameters...), void** arguments, std::index_sequence<Index...>) {
    auto read = [](auto value, void* from) { return memcpy(&value, from, sizeof value), value; };
    function(read(Parameters{}, arguments[Index])...);
}

// Takes its arguments as cudaLaunchKernel does: a pointer to each.
template <class... Parameters>
int launch(void (*function)(Parameters...), const unsigned* sizes, bool reverse, void** arguments) {
    return launch({sizes[0], sizes[1], sizes[2]}, {sizes[3], sizes[4], sizes[5]}, reverse,
                  [=] { call(function, arguments, std::index_sequence_for<Parameters...>{}); });
}

}  // namespace cpu

using std::isfinite;
using std::max;
using std::min;
#ifdef __aarch64__
using __half = __fp16;  // on ARM, C++ has _Float16 only from GCC 13
#else
using __half = _Float16;
#endif
inline float __half2float(__half value) { return value; }
inline __half __float2half(float value) { return (__half)value; }
inline float __uint_as_float(unsigned bits) { float value; return memcpy(&value, &bits, 4), value; }
inline unsigned __float_as_uint(float value) { unsigned bits; return memcpy(&bits, &value, 4), bits; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clzll(unsigned long long bits) { return bits ? __builtin_clzll(bits) : 64; }
template <class T> T __ldg(const T* address) { return *address; }

inline void __syncthreads() { cpu::yield(cpu::AT_BLOCK_BARRIER); }
inline void __syncwarp(unsigned mask = ~0u) { cpu::meet_warp(mask, 0); }
template <class T> T __shfl_sync(unsigned mask, T value, int lane) { return cpu::shuffle(mask, value, lane & 31); }
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned by) { return cpu::shuffle(mask, value, (cpu::current & 31) + by); }
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned by) { return cpu::shuffle(mask, value, (cpu::current & 31) - by); }
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) { return cpu::shuffle(mask, value, (cpu::current & 31) ^ bits); }

inline unsigned __ballot_sync(unsigned mask, int vote) {
    cpu::meet_warp(mask, vote != 0);
    unsigned votes = 0;
    for (unsigned lane = 0; lane < 32; lane++)
        if (mask >> lane & 1) votes |= unsigned(cpu::from_lane(lane)) << lane;
    return votes;
}

template <class T, class U> T atomicAdd(T* address, U value) { return std::exchange(*address, *address + value); }
template <class T, class U> T atomicMax(T* address, U value) { return std::exchange(*address, max<T>(*address, value)); }
template <class T, class U> T atomicOr(T* address, U value) { return std::exchange(*address, *address | value); }
