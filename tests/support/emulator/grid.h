// Runs a kernel's blocks one by one. A block's threads take turns, each running on to its next barrier.
#pragma once

#include <cuda.h>
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <cstring>
#include <functional>
#include <vector>

struct Position {
    unsigned x;
};
Position threadIdx, blockIdx, gridDim;

namespace grid {

constexpr int FINISHED = -1, STACK_BYTES = 1 << 16;

// ucontext gives a fiber its stack. After that they switch by _longjmp, which needs no system call.
struct Fiber {
    jmp_buf start, resume;
    int stopped_at;
};

Fiber fibers[1024];
unsigned fibers_made;
jmp_buf scheduler, crash;
std::function<void()> kernel;

void yield(int line) {
    fibers[threadIdx.x].stopped_at = line;
    _longjmp(scheduler, 1);
}

void fiber_main() {
    if (_setjmp(fibers[threadIdx.x].start)) kernel();
    yield(FINISHED);
}

__attribute__((noinline)) void make_fiber() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {new char[STACK_BYTES], 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    threadIdx.x = fibers_made++;
    if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) int take_turn(unsigned thread, bool first) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(first ? fibers[thread].start : fibers[thread].resume, 1);
    return fibers[thread].stopped_at;
}

// False if its threads stop at different barriers, or only some at one.
bool run_block(unsigned threads, bool backwards) {
    for (int line = 0; line != FINISHED;) {
        bool first = line == 0;
        for (unsigned i = 0; i < threads; i++) {
            int stopped_at = take_turn(backwards ? threads - 1 - i : i, first);
            if (i > 0 && stopped_at != line) return false;
            line = stopped_at;
        }
    }
    return true;
}

struct Memory {
    void* start;
    size_t bytes;
};

__attribute__((noinline)) CUresult run_blocks(unsigned blocks, unsigned threads, Memory shared, bool backwards) {
    gridDim.x = blocks;
    for (unsigned i = 0; i < blocks; i++) {
        blockIdx.x = backwards ? blocks - 1 - i : i;
        memset(shared.start, 0xFF, shared.bytes);  // NaN, or the last block's values would hide a missing barrier
        if (!run_block(threads, backwards)) return CUDA_ERROR_LAUNCH_FAILED;
    }
    return CUDA_SUCCESS;
}

// A guard page raises SIGSEGV; the sanitizer's bounds, alignment and overflow checks raise SIGILL or SIGTRAP.
CUresult run(unsigned blocks, unsigned threads, Memory shared, bool backwards) {
    while (fibers_made < threads) make_fiber();
    const int signals[] = {SIGSEGV, SIGILL, SIGTRAP, SIGFPE};
    struct sigaction ours = {}, theirs[4];
    ours.sa_handler = [](int signal) { _longjmp(crash, signal); };
    ours.sa_flags = SA_NODEFER;
    for (int i = 0; i < 4; i++) sigaction(signals[i], &ours, &theirs[i]);
    CUresult result;
    switch (_setjmp(crash)) {
        case 0: result = run_blocks(blocks, threads, shared, backwards); break;
        case SIGSEGV: result = CUDA_ERROR_ILLEGAL_ADDRESS; break;
        default: result = CUDA_ERROR_ILLEGAL_INSTRUCTION;
    }
    for (int i = 0; i < 4; i++) sigaction(signals[i], &theirs[i], nullptr);
    return result;
}

}  // namespace grid

void wait_at_barrier(int line) {
    if (!_setjmp(grid::fibers[threadIdx.x].resume)) grid::yield(line);
}
