// What the build embeds in the library; images.cpp.j2 defines it.
#pragma once

#include <cstddef>
#include <span>

namespace gemmsmith {

struct Image {
  const char* name;
  const char* arch;
  const char* compressed;  // its machine code, in zlib's format
  size_t compressed_bytes;
  size_t bytes;
};

std::span<const Image> embedded_images();
const char* embedded_manifest();

}  // namespace gemmsmith
