// The C interface of the kernel library. It knows no kernel in particular: the caller describes a sequence of launches
// once, as a program, and runs it with the pointers of each call. Every function is thread-safe.
//
// Addresses in a program are symbolic: (slot << 48) + offset, where the offset may be negative. The base of slot 0 is
// zero, and that of slot i is the run's pointers[i - 1].
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum {
  GEMMSMITH_ABI_VERSION = 1,  // Raise it with any change to this file's types or functions.
  GEMMSMITH_MAX_POINTERS = 24,
  GEMMSMITH_MAX_PARAM_BYTES = 2048,
  GEMMSMITH_MAX_RANK = 5,
};

typedef enum { GEMMSMITH_OK, GEMMSMITH_BAD_ARGUMENT, GEMMSMITH_FAILED } GemmsmithStatus;

// A TMA descriptor that each run encodes into the kernel's parameters. Reads out of bounds give zeros.
typedef struct {
  uint32_t field_offset;  // A multiple of 64.
  uint64_t address;       // Symbolic.
  uint32_t element_bytes;
  uint32_t rank;
  uint64_t dims[GEMMSMITH_MAX_RANK];         // Innermost first.
  uint64_t strides[GEMMSMITH_MAX_RANK - 1];  // In bytes, of all dimensions but the innermost.
  uint32_t box[GEMMSMITH_MAX_RANK];
  uint32_t swizzle_bytes;
  uint32_t l2_promotion_bytes;
} GemmsmithTensorMap;

typedef struct {
  int kernel;
  uint32_t grid[3];  // In blocks.
  uint32_t threads;
  uint32_t cluster;  // Blocks along x; 1 launches without clusters.
  uint32_t shared_bytes;
  int dependent;       // Whether it may start before the previous kernel in the stream has finished.
  const void* params;  // The kernel's one argument, a struct passed by value.
  size_t param_bytes;
  const uint32_t* pointer_offsets;  // Where the struct holds symbolic addresses.
  size_t pointer_count;
  const GemmsmithTensorMap* maps;
  size_t map_count;
} GemmsmithLaunch;

typedef struct GemmsmithProgram GemmsmithProgram;

int gemmsmith_abi_version(void);

// Describes the embedded instances, as JSON. Needs no driver.
const char* gemmsmith_manifest(void);

// The reason for this thread's latest status other than GEMMSMITH_OK.
const char* gemmsmith_last_error(void);

// Gives the handle of a kernel on one device, loading it on first use. Legal during stream capture.
GemmsmithStatus gemmsmith_load_kernel(const char* name, const char* arch, int device, uint32_t shared_bytes,
                                      int* kernel);

// How many clusters of this shape the device can run at once.
GemmsmithStatus gemmsmith_resident_clusters(int kernel, int device, uint32_t threads, uint32_t shared_bytes,
                                            uint32_t cluster, int* count);

// Copies all that `launches` points to.
GemmsmithStatus gemmsmith_create_program(int device, const GemmsmithLaunch* launches, size_t count,
                                         GemmsmithProgram** program);
void gemmsmith_destroy_program(GemmsmithProgram* program);

// Enqueues the launches on `stream`, whichever device is current. Allocates nothing and takes no lock.
GemmsmithStatus gemmsmith_run_program(const GemmsmithProgram* program, uint64_t stream, const uint64_t* pointers,
                                      size_t count);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
