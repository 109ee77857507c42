// Stands in for templates/common/warp.cuh: the lanes of one warp are fibers, which sync at every collective.
#pragma once

#include <ucontext.h>

#include <functional>
#include <vector>

#define __device__
#define __forceinline__ inline
#include "common/base.h"

namespace gemmsmith::warp {

inline int current;
inline ucontext_t scheduler, fibers[kWarp];
inline int64_t posted[2][kWarp];  // two, as a lane may post again before the others have read
inline int rounds[kWarp];
inline std::function<void()> body;

inline int lane() { return current; }

// Every lane's value.
inline const int64_t* exchange(int64_t value) {
  int64_t* values = posted[rounds[current]++ % 2];
  values[current] = value;
  swapcontext(&fibers[current], &scheduler);
  return values;
}

template <class T>
T shuffle(T value, int source) {
  return exchange(value)[source];
}

template <class T>
T shuffle_up(T value, int distance) {
  return shuffle(value, lane() >= distance ? lane() - distance : lane());
}

inline int count(bool condition) {
  const int64_t* values = exchange(condition);
  int total = 0;
  for (int i = 0; i < kWarp; ++i) total += values[i];
  return total;
}

// Runs `work` on every lane. Returns false if the lanes took different numbers of collectives.
inline bool run(std::function<void()> work) {
  constexpr size_t kStack = 1 << 16;
  static std::vector<char> stacks(kWarp * kStack);
  int finished = 0;
  body = [&] { work(), ++finished; };
  for (int i = 0; i < kWarp; ++i) {
    getcontext(&fibers[i]);
    fibers[i].uc_stack = {&stacks[i * kStack], 0, kStack};
    fibers[i].uc_link = &scheduler;
    makecontext(&fibers[i], [] { body(); }, 0);
    rounds[i] = 0;
  }
  while (finished == 0)
    for (current = 0; current < kWarp; ++current) swapcontext(&scheduler, &fibers[current]);
  return finished == kWarp;
}

}  // namespace gemmsmith::warp
