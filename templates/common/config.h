// An instance is a family's kernel, instantiated with a struct of constants that its class in codegen/families writes.
// Kernels call that struct C. Each family's config.h documents its members, as a concept that the entry point checks.
#pragma once

#include "common/base.h"

namespace gemmsmith {

template <class A, class B>
constexpr bool kIsSame = false;

template <class A>
constexpr bool kIsSame<A, A> = true;

// `{ C::name } -> Constant<T>` asks for a member `static constexpr T name`.
template <class Member, class T>
concept Constant = kIsSame<Member, const T&>;

}  // namespace gemmsmith
