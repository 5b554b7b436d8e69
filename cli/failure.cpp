#include "failure.h"

#include <c10/util/Exception.h>

#include <iostream>

#include "rhea/framework/base/error.h"

namespace rhea::cli {
namespace {

std::string error_prefix = "rhea: ";

}  // namespace

void name_rank_in_errors(int rank) { error_prefix = str("rhea: rank ", rank, ": "); }

void fail(const std::string& message, int status) {
  std::cout.flush();
  std::cerr << error_prefix + message + '\n';
  std::_Exit(status);
}

void reporting_errors(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    fail(error.what(), 2);
  } catch (const c10::Error& error) {
    fail(std::getenv("TORCH_SHOW_CPP_STACKTRACES") != nullptr ? error.what() : error.what_without_backtrace(), 1);
  } catch (const std::exception& error) {
    fail(error.what(), 1);
  }
}

}  // namespace rhea::cli
