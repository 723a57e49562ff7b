// PTX text as words and signs, and the small phrases that both modules and kernels contain.
#pragma once

#include <string_view>
#include <vector>

#include "base.h"

namespace gpusim {

class Tokens {
 public:
  explicit Tokens(std::string_view text) : text_(text) { next(); }

  std::string_view peek() const { return token_; }  // empty at the end
  std::string_view next();
  bool take(std::string_view token);  // if that is what comes next
  void skip_past(std::string_view token);
  void skip_braces();
  bool is_at_number() const { return token_ == "-" || isdigit(token_[0]); }

 private:
  bool is_at(std::string_view text) const { return text_.substr(at_).starts_with(text); }
  void skip_line();
  std::string_view scan();

  std::string_view text_, token_;
  size_t at_ = 0;
};

struct Variable {
  std::string name, space;
  size_t bytes = 0, element_bytes = 1, alignment = 1;
  u8* storage = nullptr;  // in global or constant memory
};

std::vector<std::string> split_at_dots(std::string_view word);
// Its bits. A decimal fraction is a float unless `is_double`.
u64 read_number(Tokens& in, bool is_double = false);
// From the directives before a variable's name to the end of its sizes.
Variable read_declaration(Tokens& in);

}  // namespace gpusim
