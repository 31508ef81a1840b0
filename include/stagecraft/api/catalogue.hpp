#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "stagecraft/api/family.hpp"
#include "stagecraft/api/specialised.hpp"

// What a file can load depends on its compiler and on the prebuilt catalogue that it links, if any. Each
// combination has its own inline namespaces, so that link order cannot choose between them.
#ifdef STAGECRAFT_CATALOGUE_HEADER
#include STAGECRAFT_CATALOGUE_HEADER
#else
#include "stagecraft/api/build.hpp"
#include "stagecraft/api/zoo.hpp"

#define STAGECRAFT_CATALOGUE_NAME from_headers
namespace stagecraft::inline STAGECRAFT_CATALOGUE_NAME {
using catalogue = zoo;
template <class Family, class Backend>
inline constexpr bool is_prebuilt = false;
}  // namespace stagecraft::inline STAGECRAFT_CATALOGUE_NAME
#endif

#ifdef __CUDACC__
#define STAGECRAFT_BUILD_NAMESPACE stagecraft::inline STAGECRAFT_CATALOGUE_NAME::inline by_nvcc
#else
#define STAGECRAFT_BUILD_NAMESPACE stagecraft::inline STAGECRAFT_CATALOGUE_NAME::inline by_host_compiler
#endif

namespace stagecraft::detail {

struct backend_entry {
  std::string (*problem)(const load_options&) = nullptr;
  std::unique_ptr<model> (*build)(const config&, const tensor_source&, const load_options&,
                                  definer) = nullptr;
  model_info (*measure)(const config&, const tensor_source&, const load_options&, definer) = nullptr;
  definer define = nullptr;
};

/// One family, with its types erased. A back end that was not built has null functions.
struct family_entry {
  std::string_view model_type;
  backend_entry twin;
  backend_entry host;
  backend_entry gpu;
};

}  // namespace stagecraft::detail

namespace STAGECRAFT_BUILD_NAMESPACE {

#ifdef __CUDACC__
inline constexpr bool compiles_cuda = true;
#else
inline constexpr bool compiles_cuda = false;
#endif

/// Whether a tag takes the place of one of the library's. One that derives from none takes that of `cpu`.
template <class Tag, class Backend>
inline constexpr bool stands_for =
    std::derived_from<Tag, Backend> || (std::is_same_v<Backend, cpu> && std::derived_from<Tag, backend_tag> &&
                                        !std::derived_from<Tag, native> && !std::derived_from<Tag, cuda>);

template <class Backend, class... Wanted>
struct tag_for : std::type_identity<Backend> {};
template <class Backend, class First, class... Rest>
struct tag_for<Backend, First, Rest...>
    : std::conditional_t<stands_for<First, Backend>, std::type_identity<First>, tag_for<Backend, Rest...>> {};

template <class Family, class... Wanted>
struct shaped : std::type_identity<Family> {};
template <class Family, class First, class... Rest>
struct shaped<Family, First, Rest...> : shaped<Family, Rest...> {};
template <class Family, model_shape First, class... Rest>
struct shaped<Family, First, Rest...> : std::type_identity<specialised<Family, First>> {};

/// The family on `Backend`, if that is among `Wanted` (or none is named) and this file can have it.
/// `native` is compiled only when it is named.
template <class Unshaped, class Backend, class... Wanted>
constexpr detail::backend_entry entry_for() {
  static_assert(((std::derived_from<Wanted, backend_tag> || model_shape<Wanted>) && ...),
                "stagecraft: after the family, name only back ends and a shape");
  using family = typename shaped<Unshaped, Wanted...>::type;
  using tag = typename tag_for<Backend, Wanted...>::type;
  constexpr bool named = (stands_for<Wanted, Backend> || ...);
  constexpr bool compiles = tag::on_gpu ? compiles_cuda : requires { sizeof(typename tag::runtime); };
  constexpr bool prebuilt = is_prebuilt<family, dry_run> && std::is_same_v<tag, Backend>;
  constexpr bool possible = prebuilt ? is_prebuilt<family, Backend> : compiles;
  constexpr bool by_default = (model_shape<Wanted> && ...) && (prebuilt || !std::is_same_v<Backend, native>);
  static_assert(possible || !named,
                "stagecraft: that back end is not built; cuda needs nvcc, and native needs "
                "kernels/native/runtime.hpp, unless a catalogue has them");
  if constexpr (possible && (named || by_default)) {
    using builder = family_builder<family, tag>;
    return {&builder::problem, &builder::build, &builder::measure, &builder::define};
  } else {
    return {};
  }
}

template <class Families>
struct as_family_list : std::type_identity<family_list<Families>> {};
template <class... Families>
struct as_family_list<family_list<Families...>> : std::type_identity<family_list<Families...>> {};

template <class... Wanted, class... Families>
std::vector<detail::family_entry> entries_for(family_list<Families...> /*families*/) {
  return {{family_reader<Families>::model_type(), entry_for<Families, native, Wanted...>(),
           entry_for<Families, cpu, Wanted...>(), entry_for<Families, cuda, Wanted...>()}...};
}

}  // namespace STAGECRAFT_BUILD_NAMESPACE
