// One file of PTX. Its kernels are parsed as they are asked for.
#pragma once

#include <map>
#include <memory>

#include "ptx/kernel.h"
#include "ptx/tokens.h"

namespace gpusim {

class Module {
 public:
  explicit Module(std::string text);
  Kernel* kernel(const std::string& name);  // null if there is none

  std::map<std::string, Variable> variables;
  std::map<std::string, std::string_view> functions;  // the text of each, from its signature on

 private:
  void add_function(Tokens& in);
  void add_variable(Tokens& in);

  std::string text_;
  std::map<std::string, std::unique_ptr<Kernel>> kernels_;
};

std::unique_ptr<Kernel> parse_kernel(const Module& module, const std::string& name);

}  // namespace gpusim
