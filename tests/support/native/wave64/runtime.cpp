// Stands in for libamdhip64.so: a launch runs the kernel on the host, one block at a time, with a fiber for each lane.
//
// A wave runs alone until its next barrier, and waves take turns in alternating order, so a missing barrier always
// shows. LDS starts as NaN. A write past it, or a meeting that only some lanes come to, fails the launch.
#undef _FORTIFY_SOURCE  // it refuses jumps between stacks
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>

#include "lanes.h"

constexpr int kMaxThreads = 1024, kStackBytes = 1 << 17, kMaxLds = 160 << 10, kGuardBytes = 4096;

// The kernels' dynamic LDS.
namespace gemmsmith::block_rows {
alignas(128) thread_local uint8_t memory[kMaxLds + kGuardBytes];
}
namespace gemmsmith::direct {
alignas(128) thread_local uint8_t memory[kMaxLds + kGuardBytes];
}
namespace gemmsmith::tiled {
alignas(128) thread_local uint8_t memory[kMaxLds + kGuardBytes];
}

namespace wave64 {

Place place;

namespace {

enum Status { kSuccess, kInvalidValue, kNotFound, kDiverged, kPastLds };
enum class State { Ready, Waiting, Done };

struct Params {
  char bytes[2048];  // a struct this large is passed in memory, as each kernel's own is
};
using Kernel = void (*)(Params);

struct Lane {
  jmp_buf context;
  State state;
  Meeting meeting;
  bool started;
  int turn;
};

Lane lanes[kMaxThreads];
Post posts[2][kMaxThreads];  // two, as a lane may post again before the others have read
jmp_buf scheduler;
Kernel kernel;
const Params* params;
Kernel (*load)(const char* name);
int current_device;

void leave(State state) {
  lanes[place.thread].state = state;
  if (!_setjmp(lanes[place.thread].context)) _longjmp(scheduler, 1);
}

// swapcontext makes a system call, so it only starts a fiber, which then serves every later block.
void resume(uint32_t thread) {
  alignas(16) static char stacks[kMaxThreads][kStackBytes + 320];  // the odd size spreads them over the cache
  place.thread = thread;
  if (_setjmp(scheduler)) return;
  if (lanes[thread].started) _longjmp(lanes[thread].context, 1);
  lanes[thread].started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[thread], 0, kStackBytes};
  makecontext(
      &start,
      [] {
        while (true) kernel(*params), leave(State::Done);
      },
      0);
  setcontext(&start);
}

// Runs a wave to its next barrier or its end. Returns false if its lanes part ways.
bool run_wave(uint32_t first) {
  Lane* const wave = lanes + first;
  const auto at_barrier = [](const Lane& lane) {
    return lane.state == State::Done || lane.meeting == Meeting::Barrier;
  };
  while (true) {
    for (int i = 0; i < kLanes; ++i)
      if (wave[i].state != State::Done) resume(first + i);
    if (std::all_of(wave, wave + kLanes, at_barrier)) return true;
    for (int i = 0; i < kLanes; ++i)
      if (wave[i].state == State::Done || wave[i].meeting != wave[0].meeting) return false;
  }
}

Status run_block(uint32_t lds_bytes, bool backwards) {
  uint8_t* const memories[] = {gemmsmith::block_rows::memory, gemmsmith::direct::memory, gemmsmith::tiled::memory};
  for (uint8_t* memory : memories) std::memset(memory, 0xFF, lds_bytes + kGuardBytes);
  for (uint32_t i = 0; i < place.threads; ++i) lanes[i].state = State::Ready, lanes[i].turn = 0;
  while (std::any_of(lanes, lanes + place.threads, [](const Lane& lane) { return lane.state != State::Done; })) {
    for (uint32_t first = 0; first < place.threads; first += kLanes) {
      if (run_wave(backwards ? place.threads - kLanes - first : first)) continue;
      for (Lane& lane : lanes) lane.started = false;
      return kDiverged;
    }
  }
  for (uint8_t* memory : memories)
    if (std::count(memory + lds_bytes, memory + lds_bytes + kGuardBytes, 0xFF) != kGuardBytes) return kPastLds;
  return kSuccess;
}

}  // namespace

Post& post() { return posts[lanes[place.thread].turn][place.thread]; }

const Post* meet(Meeting meeting) {
  Lane& lane = lanes[place.thread];
  const Post* wave = posts[lane.turn] + place.thread / kLanes * kLanes;
  lane.turn ^= 1;
  lane.meeting = meeting;
  leave(State::Waiting);
  return wave;
}

extern "C" {

// `loader` compiles the named kernel for the host.
void wave64_set_loader(Kernel (*loader)(const char*)) { load = loader; }

int hipGetDevice(int* device) { return *device = current_device, kSuccess; }
int hipSetDevice(int device) { return current_device = device, kSuccess; }
int hipThreadExchangeStreamCaptureMode(int*) { return kSuccess; }
int hipModuleLoadData(void**, const void*) { return kSuccess; }
int hipModuleGetFunction(Kernel* function, void*, const char* name) {
  return (*function = load(name)) ? kSuccess : kNotFound;
}

const char* hipGetErrorName(int status) {
  constexpr const char* kNames[] = {"hipSuccess", "hipErrorInvalidValue", "hipErrorNotFound", "a wave diverged",
                                    "a write past the LDS"};
  return kNames[status];
}

int hipModuleLaunchKernel(Kernel function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                          unsigned threads_z, unsigned lds_bytes, void*, void** arguments, void**) {
  if (!x || !y || z * threads_y * threads_z != 1 || threads % kLanes || threads > kMaxThreads || lds_bytes > kMaxLds)
    return kInvalidValue;
  kernel = function;
  params = static_cast<const Params*>(arguments[0]);
  for (uint64_t block = 0; block < uint64_t(x) * y; ++block) {
    place = {0, threads, {uint32_t(block % x), uint32_t(block / x)}, {x, y}};
    if (const Status status = run_block(lds_bytes, block % 2)) return status;
  }
  return kSuccess;
}

}  // extern "C"

}  // namespace wave64
