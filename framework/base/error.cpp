#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

thread_local Strings activities;

}  // namespace

Activity::Activity(std::string name) { activities.push_back(std::move(name)); }
Activity::~Activity() { activities.pop_back(); }

std::string Activity::current() { return activities.empty() ? "the step" : join(activities); }

}  // namespace rhea
