#include "ptx/module.h"

#include <cstring>

#include "machine/global_memory.h"

namespace gpusim {

Module::Module(std::string text) : text_(std::move(text)) {
  for (Tokens in(text_); !in.peek().empty();) {
    const std::string_view first = in.peek();
    if (in.take(".entry") || in.take(".func")) {
      add_function(in);
    } else if (first == ".section") {
      in.skip_braces();
    } else if (first == ".global" || first == ".const" || first == ".shared") {
      add_variable(in);
    } else {
      in.next();
    }
  }
}

void Module::add_function(Tokens& in) {
  const char* start = in.peek().data();
  if (in.take("(")) in.skip_past(")");  // its results
  const std::string name(in.next());
  while (in.peek() != "{" && in.peek() != ";") require(!in.next().empty(), "the PTX ends too soon");
  if (in.take(";")) return;  // it is only declared
  in.skip_braces();
  functions[name] = {start, in.peek().data()};
}

void Module::add_variable(Tokens& in) {
  Variable variable = read_declaration(in);
  if (variable.space != "shared") {
    variable.storage = static_cast<u8*>(allocate(variable.bytes));
    memset(variable.storage, 0, variable.bytes);
  }
  for (size_t at = 0; !in.take(";");) {
    if (in.take("=") || in.take("{") || in.take("}") || in.take(",")) continue;
    require(in.is_at_number(), "the simulator lacks variables that start out as addresses");
    require(at < variable.bytes, "a variable has more values than room");
    const u64 value = read_number(in, variable.element_bytes == 8);
    memcpy(variable.storage + at, &value, variable.element_bytes);
    at += variable.element_bytes;
  }
  variables[variable.name] = variable;
}

Kernel* Module::kernel(const std::string& name) {
  if (!functions.contains(name)) return nullptr;
  if (!kernels_.contains(name)) kernels_.emplace(name, parse_kernel(*this, name));
  return kernels_[name].get();
}

}  // namespace gpusim
