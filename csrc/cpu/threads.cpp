// After each of torch's operations its OpenMP workers spin for some milliseconds, and threads of
// our own would have to fight them for the cores: that makes a small call up to twice as slow.
// So where torch has loaded an OpenMP runtime, its workers are borrowed. It is looked up and never
// linked, because a second copy collides with torch's on macOS; and it is left alone in a forked
// child, where it would wait for workers that no longer exist. Otherwise threads last for one call.
#include "cpu/threads.h"

#include <cstdio>
#include <cstring>
#include <exception>
#include <thread>
#include <vector>

#ifdef __linux__
#include <dlfcn.h>
#include <pthread.h>
#endif

namespace ntkit::cpu {
namespace {

// What GCC compiles `omp parallel` to. The LLVM and Intel runtimes provide it too.
using OpenMpParallel = void (*)(void (*body)(void*), void* context, unsigned threads,
                                unsigned flags);

OpenMpParallel find_open_mp();
OpenMpParallel open_mp = find_open_mp();

#ifdef __linux__
// Whether a fork came before this library was loaded, which no handler could have seen. The ninth
// field of the process's status holds the kernel's flags; the second, a name, may hold spaces.
bool may_be_forked_child() {
  constexpr unsigned long forked_without_exec = 0x40;
  char line[512] = {};
  if (std::FILE* file = std::fopen("/proc/self/stat", "r")) {
    line[std::fread(line, 1, sizeof line - 1, file)] = 0;
    std::fclose(file);
  }
  const char* fields = std::strrchr(line, ')');
  unsigned long flags = 0;
  return !fields || std::sscanf(fields, ") %*c %*d %*d %*d %*d %*d %lu", &flags) != 1 ||
         (flags & forked_without_exec) != 0;
}

OpenMpParallel find_open_mp() {
  if (may_be_forked_child() || pthread_atfork(nullptr, nullptr, [] { open_mp = nullptr; }) != 0) {
    return nullptr;
  }
  return reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
}
#else
OpenMpParallel find_open_mp() { return nullptr; }
#endif

}  // namespace

void run_together(int threads, void (*body)(void*), void* context) {
  if (threads > 1 && open_mp) return open_mp(body, context, threads, 0);
  std::vector<std::thread> helpers;
  try {
    for (int i = 1; i < threads; ++i) helpers.emplace_back(body, context);
  } catch (const std::exception&) {
    // The system has no more threads to give; those that started do all the work.
  }
  body(context);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace ntkit::cpu
