// The constants of a block_table instance, from codegen/families/block_table.py.
#pragma once

#include "common/config.h"

namespace gemmsmith::block_table {

template <class C>
concept IsConfig = requires {
  { C::threads } -> Constant<int>;
};

}  // namespace gemmsmith::block_table
