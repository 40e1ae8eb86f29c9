// The simulated GPU's memory, streams and graphs. One stream does its work at once. All others do theirs as late as
// CUDA would allow, which is when somebody waits for it, and a capture only notes it down.
#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>

extern "C" {
std::atomic<long> used, peak, cap, idle, replays;
long prompt_stream;
}

// Host memory that stands for the card's. Queued work keeps it from the system, but not from being "freed".
struct Block {
    DataPtr host;
    long bytes, stream, pool;
    bool is_free = false, is_on_many_streams = false;
    void poison() { memset(host.get(), 0xFF, bytes); }  // NaN, in every floating-point type
};
using BlockPtr = std::shared_ptr<Block>;

struct Work {
    std::function<void()> run;
    std::vector<BlockPtr> blocks;
};
struct Queue {
    std::deque<Work> pending;
    long done = 0;
};
struct Graph {
    std::vector<Work> nodes;
    long pool;
};

// These outlive the tensors that Python frees at its exit. No work runs while the lock is held.
static auto& books = *new std::recursive_mutex;
static auto& blocks = *new std::map<char*, std::weak_ptr<Block>>;
static auto& pools = *new std::map<long, std::vector<BlockPtr>>;
static auto& queues = *new std::map<long, Queue>;
static Graph* captured;
static thread_local bool is_scratch;  // what is computed now will be copied to its place, or thrown away
#define LOCKED std::lock_guard<std::recursive_mutex> lock(books)

struct Scratch {
    bool before = std::exchange(is_scratch, true);
    ~Scratch() { is_scratch = before; }
};

static bool is_put_off() { return !is_scratch && (stream != prompt_stream || is_capturing()); }

static BlockPtr block_at(const void* address) {
    LOCKED;
    auto after = blocks.upper_bound((char*)address);
    BlockPtr block = after == blocks.begin() ? nullptr : (--after)->second.lock();
    return block && (char*)address < after->first + block->bytes ? block : nullptr;
}

static void submit(long to, Work work) {
    if (to == prompt_stream && to != captured_stream) return work.run();
    LOCKED;
    if (to == captured_stream) captured->nodes.push_back(std::move(work));
    else queues[to].pending.push_back(std::move(work));
}

static void run_until(long of, long mark) {
    for (Work work;; work.run()) {
        Work over = std::move(work);
        LOCKED;
        Queue& queue = queues[of];
        if (queue.done >= mark || queue.pending.empty()) return;
        work = std::move(queue.pending.front());
        queue.pending.pop_front(), queue.done++;
    }
}

// Torch gives freed memory to the next tensor on the stream that allocated it, whatever other streams still do.
static void free_block(const BlockPtr& block) {
    {
        LOCKED;
        block->is_free = true;
        if (block->pool) return void(idle += block->bytes);
        used -= block->bytes, blocks.erase((char*)block->host.get());
    }
    if (block.use_count() > 1 && !block->is_on_many_streams && block->stream != captured_stream)
        submit(block->stream, {[block] { block->poison(); }});
}

static DataPtr lend(BlockPtr block) {
    void* start = block->host.get();
    auto give_back = [](void* held) { free_block(*std::unique_ptr<BlockPtr>((BlockPtr*)held)); };
    return DataPtr(start, new BlockPtr(std::move(block)), give_back, CARD);
}

static void require_room(long bytes) {
    TORCH_CHECK_WITH(OutOfMemoryError, is_scratch || !bytes || used + bytes <= cap,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
}

// Make host memory count as the card's, for as long as it lives.
static DataPtr charge(DataPtr host, long bytes) {
    bytes *= !is_scratch;
    require_room(bytes);
    long pool = bytes && is_capturing() ? captured->pool : 0;
    auto block = std::make_shared<Block>(Block{std::move(host), bytes, stream, pool});
    LOCKED;
    peak = std::max<long>(peak, used += bytes), blocks[(char*)block->host.get()] = block;
    if (pool) pools[pool].push_back(block);
    return lend(std::move(block));
}

static BlockPtr reuse_in_pool(long bytes) {
    LOCKED;
    BlockPtr best;
    for (auto& block : pools[captured->pool])
        if (block->is_free && block->bytes >= bytes && (!best || block->bytes < best->bytes)) best = block;
    if (best) best->is_free = false, idle -= best->bytes, best->poison();
    return best;
}

struct Simulated : c10::Allocator {
    DataPtr allocate(size_t n) override {
        if (BlockPtr block = n && is_capturing() && !is_scratch ? reuse_in_pool(n) : nullptr) return lend(block);
        require_room(n);
        DataPtr fresh = charge(c10::GetCPUAllocator()->allocate(n), n);
        if (is_put_off()) memset(fresh.get(), 0xFF, n);
        return fresh;
    }
    void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} simulated_gpu;
c10::Allocator* const memory = &simulated_gpu;

extern "C" {

// For the emulator's driver. Any word of a job that points into the card's memory is taken for an operand.
bool put_off_kernel(const std::function<void()>& kernel, const std::string& job) {
    if (!is_put_off()) return false;
    Work work{kernel};
    for (size_t i = 0; i + sizeof(void*) <= job.size(); i += sizeof(void*))
        if (BlockPtr block = block_at(*(void**)&job[i])) work.blocks.push_back(block);
    return submit(stream, std::move(work)), true;
}

// For streams.py. An event is a stream, and how much work that had been given.
long mark(long of) {
    LOCKED;
    return queues[of].done + queues[of].pending.size();
}
long has_reached(long of, long mark) {
    LOCKED;
    return queues[of].done >= mark;
}
void finish(long of, long mark) { run_until(of, mark); }
void wait_for(long waiting, long of, long mark) { submit(waiting, {[=] { run_until(of, mark); }}); }

void begin_graph(long pool) { captured = new Graph{{}, pool}; }
Graph* end_graph() { return std::exchange(captured, nullptr); }
void destroy_graph(Graph* graph) { delete graph; }

// Return whether all the memory that it uses is still there.
long replay_graph(Graph* graph) {
    for (auto& node : graph->nodes)
        for (auto& block : node.blocks)
            if (block->is_free && !block->pool) return false;
    auto poison_pool = [shared = pools[graph->pool]] {
        for (auto& block : shared) block->poison();
    };
    submit(stream, {poison_pool});
    for (auto& node : graph->nodes) submit(stream, node);
    return ++replays;
}

long idle_blocks(long pool) {
    LOCKED;
    return std::ranges::count_if(pools[pool], [](auto& block) { return block->is_free; });
}
// Return how many blocks still have a tensor in them.
long empty_pool(long pool) {
    LOCKED;
    std::erase_if(pools[pool], [](auto& block) {
        if (block->is_free) idle -= block->bytes, block->pool = 0, free_block(block);
        return block->is_free;
    });
    if (!pools[pool].empty()) return pools[pool].size();
    return pools.erase(pool), 0;
}
}
