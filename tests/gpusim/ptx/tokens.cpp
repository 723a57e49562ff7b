#include "ptx/tokens.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "ptx/kernel.h"

namespace gpusim {

std::string_view Tokens::next() {
  const std::string_view last = token_;
  // These directives end with their line, and change nothing that a kernel computes.
  for (token_ = scan(); token_ == ".loc" || token_ == ".file" || token_ == ".version" ||
                        token_ == ".target" || token_ == ".address_size";
       token_ = scan()) {
    skip_line();
  }
  return last;
}

bool Tokens::take(std::string_view token) {
  if (token_ != token) return false;
  next();
  return true;
}

void Tokens::skip_past(std::string_view token) {
  while (!take(token)) require(!next().empty(), "the PTX ends too soon");
}

void Tokens::skip_braces() {
  skip_past("{");
  for (int depth = 1; depth;) {
    const std::string_view token = next();
    require(!token.empty(), "the PTX ends inside braces");
    depth += (token == "{") - (token == "}");
  }
}

void Tokens::skip_line() { at_ = std::min(text_.find('\n', at_), text_.size()); }

std::string_view Tokens::scan() {
  while (at_ < text_.size()) {
    if (u8(text_[at_]) <= ' ') {
      ++at_;
    } else if (is_at("//")) {
      skip_line();
    } else if (is_at("/*")) {
      at_ = text_.find("*/", at_) + 2;
    } else {
      break;
    }
  }
  const size_t start = at_;
  while (at_ < text_.size()) {
    const char c = text_[at_];
    if (isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.') {
      ++at_;
    } else if (is_at("::")) {
      at_ += 2;
    } else {
      break;
    }
  }
  if (at_ == start && at_ < text_.size()) at_ = (is_at("\"") ? text_.find('"', at_ + 1) : at_) + 1;
  return text_.substr(start, at_ - start);
}

std::vector<std::string> split_at_dots(std::string_view word) {
  std::vector<std::string> parts;
  for (size_t at = 0; at < word.size();) {
    const size_t end = std::min(word.find('.', at), word.size());
    if (end > at) parts.emplace_back(word.substr(at, end - at));
    at = end + 1;
  }
  return parts;
}

u64 read_number(Tokens& in, bool is_double) {
  const bool is_negative = in.take("-");
  const std::string word(in.next());
  if (word.size() > 2 && word[0] == '0' && strchr("fFdD", word[1])) {
    const int sign_bit = tolower(word[1]) == 'f' ? 31 : 63;
    return strtoull(word.c_str() + 2, nullptr, 16) ^ u64 { is_negative } << sign_bit;
  }
  if (word.find('.') != std::string::npos) {
    const double real = atof(word.c_str()) * (is_negative ? -1 : 1);
    return is_double ? std::bit_cast<u64>(real) : std::bit_cast<u32>(float(real));
  }
  const u64 whole = strtoull(word.c_str(), nullptr, 0);
  return is_negative ? -whole : whole;
}

Variable read_declaration(Tokens& in) {
  Variable variable;
  size_t count = 1;
  bool is_pointer = false;  // then the space and alignment that follow are its target's
  while (in.peek().starts_with(".")) {
    for (const std::string& word : split_at_dots(in.next())) {
      if (word == "ptr") {
        is_pointer = true;
      } else if (word == "align") {
        const u64 alignment = read_number(in);
        if (!is_pointer) variable.alignment = alignment;
      } else if (word == "v2" || word == "v4") {
        count = word[1] - '0';
      } else if (bytes_of(word)) {
        variable.element_bytes = bytes_of(word);
      } else if (!is_pointer) {
        variable.space = word;
      }
    }
  }
  variable.name = in.next();
  while (in.take("[")) {
    count *= in.peek() == "]" ? 0 : read_number(in);
    in.take("]");
  }
  variable.bytes = variable.element_bytes * count;
  variable.alignment = std::max(variable.alignment, variable.element_bytes);
  return variable;
}

}  // namespace gpusim
