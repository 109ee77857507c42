// What the build embeds in the library; images.cpp.j2 defines it.
#pragma once

#include <span>

namespace gemmsmith {

struct Image {
  const char* name;
  const char* arch;
  const char* code;
};

std::span<const Image> embedded_images();
const char* embedded_manifest();

}  // namespace gemmsmith
