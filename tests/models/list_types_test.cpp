#include <gtest/gtest.h>

#include <set>
#include <typeindex>

#include "stagecraft/api/zoo.hpp"

namespace list_types_test {

using namespace stagecraft;

template <class... Families>
std::set<std::type_index> list_types(family_list<Families...> /*families*/) {
  return {typeid(decltype(Families::operations(Families::read(config()))))...};
}

// Each type is lowered once for each back end, so their number decides the zoo's build time.
TEST(Zoo, FamiliesShareEightListTypes) { EXPECT_EQ(list_types(zoo{}).size(), 8); }

}  // namespace list_types_test
