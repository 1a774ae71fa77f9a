// libtorch's CPU allocator, with huge pages for the blocks that glibc maps anew each time.
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

class HugePageAllocator final : public c10::Allocator {
 public:
  explicit HugePageAllocator(size_t least) : least_(least) {}

  c10::DataPtr allocate(size_t bytes) override {
    auto block = inner_->allocate(bytes);
    if (bytes >= least_) {
      auto start = reinterpret_cast<uintptr_t>(block.get());
      auto skipped = -start % getpagesize();
      // Only advice: where the system has no huge pages, nothing changes.
      madvise(reinterpret_cast<void*>(start + skipped), bytes - skipped, MADV_HUGEPAGE);
    }
    return block;
  }

  c10::DeleterFnPtr raw_deleter() const override { return inner_->raw_deleter(); }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner_->copy_data(to, from, bytes);
  }

 private:
  c10::Allocator* inner_ = c10::GetDefaultCPUAllocator();
  size_t least_;
};

// Only the first call's size counts. The allocator is never freed, since tensors point to it.
extern "C" void rp_use_huge_pages(size_t least) {
  static auto* allocator = new HugePageAllocator(least);
  c10::SetCPUAllocator(allocator);
}
