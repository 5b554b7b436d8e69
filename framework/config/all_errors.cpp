#include "rhea/framework/config/all_errors.h"

#include <algorithm>
#include <set>

namespace rhea {
namespace {

/// Returns whether the config had it. A key inside a list takes the whole list with it, so that no item moves up.
bool remove_key(Value& config, const std::string& key) {
  const std::string path = key.substr(0, key.find('['));
  const auto is_it = [&](const Value& item) { return item.key == path; };
  if (std::erase_if(config.items, is_it) > 0) return true;
  const size_t dot = path.find('.');
  Value* section = dot == std::string::npos ? nullptr : config.find(path.substr(0, dot));
  return section != nullptr && remove_key(*section, path.substr(dot + 1));
}

}  // namespace

void read_with_all_errors(Value config, Strings known, const std::function<void(const Value&)>& read) {
  constexpr size_t kMost = 30;
  std::set<std::string> changed_sections;
  while (known.size() < kMost) {
    try {
      read(config);
      break;
    } catch (const OptionError& error) {
      const std::string& key = error.key();
      const std::string section = split(key + ".", '.')[0];
      const bool is_first_here = changed_sections.insert(section).second;
      if (is_first_here || !error.may_follow_from_others()) known.emplace_back(error.what());
      // Which other keys a section has depends on its name, and what suits them on its flavor.
      const bool spoils_section =
          error.may_follow_from_others() || key == section + ".name" || key == section + ".flavor";
      if (!remove_key(config, spoils_section ? section : key)) break;
    } catch (const InputError& error) {
      if (known.empty()) throw;
      if (changed_sections.empty()) known.emplace_back(error.what());
      break;
    }
  }
  if (known.size() == 1) throw InputError(known[0]);
  if (!known.empty()) throw InputError("the config has ", known.size(), " errors:\n", join(known, "\n"));
}

}  // namespace rhea
