// An op that has to leave its fast kernels on a GPU says so, once.
#pragma once

#include <functional>
#include <set>
#include <string>

namespace rhea::kernels {

class SlowPathLog {
 public:
  explicit SlowPathLog(std::function<void(const std::string&)> warn) : warn_(std::move(warn)) {}

  /// While it lives, this thread's reports go to `log`. Otherwise they become LibTorch's warnings.
  class Scope {
   public:
    explicit Scope(SlowPathLog& log);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    SlowPathLog* outer_;
  };

  static void report(const std::string& message);

 private:
  std::function<void(const std::string&)> warn_;
  std::set<std::string> said_;
};

}  // namespace rhea::kernels
