// Implements gemmsmith.h. No exception crosses that interface.
#include <algorithm>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "host/gemmsmith.h"
#include "host/images.h"
#include "host/table.h"
#include "launch.h"  // of the vendor's folder

using namespace gemmsmith;

struct GemmsmithProgram {
  std::vector<Launch> launches;
  size_t pointer_count = 0;
};

namespace {

// Never destroyed: other threads may still be loading kernels while the process exits.
KernelTable& kernels = *new KernelTable;
thread_local std::string last_error;

template <class Body>
GemmsmithStatus guarded(Body body) {
  try {
    body();
    return GEMMSMITH_OK;
  } catch (const std::invalid_argument& error) {
    last_error = error.what();
    return GEMMSMITH_BAD_ARGUMENT;
  } catch (const std::exception& error) {
    last_error = error.what();
    return GEMMSMITH_FAILED;
  }
}

}  // namespace

int gemmsmith_abi_version() { return GEMMSMITH_ABI_VERSION; }

const char* gemmsmith_manifest() { return embedded_manifest(); }

const char* gemmsmith_last_error() { return last_error.c_str(); }

GemmsmithStatus gemmsmith_load_kernel(const char* name, const char* arch, int device, uint32_t shared_bytes,
                                      int* kernel) {
  return guarded([&] {
    *kernel = kernels.load(name, arch, device);
    kernels.prepare(*kernel, device, shared_bytes, 1);
  });
}

GemmsmithStatus gemmsmith_resident_clusters(int handle, int device, uint32_t threads, uint32_t shared_bytes,
                                            uint32_t cluster, int* count) {
  return guarded([&] {
    *count = resident_clusters(kernels.prepare(handle, device, shared_bytes, cluster), threads, shared_bytes, cluster);
  });
}

GemmsmithStatus gemmsmith_create_program(int device, const GemmsmithLaunch* launches, size_t count,
                                         GemmsmithProgram** result) {
  return guarded([&] {
    auto program = std::make_unique<GemmsmithProgram>();
    for (const GemmsmithLaunch& spec : std::span(launches, count)) {
      const Kernel kernel = kernels.prepare(spec.kernel, device, spec.shared_bytes, spec.cluster);
      const Launch& launch = program->launches.emplace_back(spec, kernel);
      program->pointer_count = std::max(program->pointer_count, launch.last_slot());
    }
    *result = program.release();
  });
}

void gemmsmith_destroy_program(GemmsmithProgram* program) { delete program; }

GemmsmithStatus gemmsmith_run_program(const GemmsmithProgram* program, uint64_t stream, const uint64_t* pointers,
                                      size_t count) {
  return guarded([&] {
    if (count < program->pointer_count) {
      throw std::invalid_argument("the program needs " + std::to_string(program->pointer_count) + " pointers, got " +
                                  std::to_string(count));
    }
    if (program->launches.empty()) return;
    const ContextScope context(program->launches[0].name(), program->launches[0].context());
    for (const Launch& launch : program->launches) launch.enqueue(stream, pointers);
  });
}
