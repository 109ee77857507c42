// Decompresses an embedded image. zlib is opened by name because every Linux has the library, but not its header.
#pragma once

#include <dlfcn.h>

#include <memory>
#include <stdexcept>
#include <string>

#include "host/images.h"

namespace gemmsmith {

// A driver may read the code again at any time, so the caller keeps it for as long as the kernel is loaded.
inline std::shared_ptr<const char[]> inflate(const Image& image) {
  using Uncompress = int(char* to, unsigned long* to_bytes, const char* from, unsigned long from_bytes);
  static Uncompress* const uncompress = [] {
    void* zlib = dlopen("libz.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!zlib) throw std::runtime_error(std::string("cannot load zlib, which unpacks the kernels: ") + dlerror());
    return reinterpret_cast<Uncompress*>(dlsym(zlib, "uncompress"));
  }();
  std::shared_ptr<char[]> code(new char[image.bytes]);
  unsigned long bytes = image.bytes;
  if (uncompress(code.get(), &bytes, image.compressed, image.compressed_bytes) || bytes != image.bytes) {
    throw std::runtime_error(std::string("the code of ") + image.name + " is damaged; reinstall gemmsmith");
  }
  return code;
}

}  // namespace gemmsmith
