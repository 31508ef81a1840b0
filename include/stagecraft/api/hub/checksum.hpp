#pragma once

#include <openssl/evp.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "stagecraft/api/hub/names.hpp"
#include "stagecraft/checkpoint/input_file.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// The Hub's ETag is the SHA-256 of a large file, and the Git object id of a small one.
constexpr bool is_checksum(std::string_view etag) { return is_hex(etag, 64) || is_hex(etag, 40); }

/// `checksum` must satisfy `is_checksum`.
inline bool has_checksum(const std::filesystem::path& path, std::string_view checksum) {
  constexpr std::uint64_t piece_bytes = 1 << 20;
  const auto check = [](int status) { require(status == 1, "OpenSSL cannot compute a checksum"); };
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  const auto add = [&](const std::string& bytes) {
    check(EVP_DigestUpdate(context.get(), bytes.data(), bytes.size()));
  };

  const input_file file(path);
  const bool is_git_id = checksum.size() == 40;
  check(context ? EVP_DigestInit_ex(context.get(), is_git_id ? EVP_sha1() : EVP_sha256(), nullptr) : 0);
  if (is_git_id) add(fmt::format("blob {}{}", file.size_bytes(), '\0'));
  for (std::uint64_t offset = 0; offset < file.size_bytes(); offset += piece_bytes) {
    add(file.read_text(offset, std::min(piece_bytes, file.size_bytes() - offset)));
  }
  unsigned char digest[EVP_MAX_MD_SIZE] = {};
  check(EVP_DigestFinal_ex(context.get(), digest, nullptr));
  return fmt::format("{:02x}", fmt::join(digest, digest + checksum.size() / 2, "")) == checksum;
}

}  // namespace stagecraft::detail
