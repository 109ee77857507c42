// See stdint.h.
#pragma once

#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
