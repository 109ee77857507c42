// What an emulated kernel asks of runtime.cpp.
#pragma once

#include <stdint.h>

namespace wave64 {

constexpr int kLanes = 64;

struct Place {
  uint32_t thread, threads, block[2], grid[2];
};

// What a lane shows to the rest of its wave.
union Post {
  uint32_t word;
  struct {
    float a[16], b[16];
  };
};

enum class Meeting { Barrier, Permute, Ballot, FirstLane, Mfma };

extern Place place;

// This lane's post for the wave's next meeting.
Post& post();

// Waits for the whole wave, or at a barrier for the whole block. Returns the wave's posts.
const Post* meet(Meeting meeting);

}  // namespace wave64
