// Which files a path names, and what is said of those that it leaves out.
#include "rhea/framework/data/file_search.h"

#include "support/token_files.h"
#include "support/training.h"

namespace rhea::test {
namespace {

Strings names_under(const TempDir& dir, const std::string& pattern) {
  Strings names;
  for (const fs::path& file : expand_paths({dir.path() / pattern}))
    names.push_back(file.lexically_relative(dir.path()));
  return names;
}

TEST(FileSearch, TwoStarsDescendToAnyDepthAndEnterNoFolderTwice) {
  const TempDir dir;
  for (const char* name : {"top.txt", "a-b/x.txt", "a/y.txt", "a/[deep]/z.txt", "a/[deep]/z.bin", "a/.git/h.txt"})
    dir.write(name, "x");
  fs::create_directory_symlink(dir.path(), dir.path() / "a/loop");
  EXPECT_EQ(names_under(dir, "**/*.txt"), (Strings{"a/[deep]/z.txt", "a/y.txt", "a-b/x.txt", "top.txt"}));
  EXPECT_EQ(names_under(dir, "a-b/**"), Strings{"a-b/x.txt"});
  EXPECT_EQ(names_under(dir, "**/*deep*/**/*.bin"), Strings{"a/[deep]/z.bin"});
  EXPECT_TRUE(throws([&] { names_under(dir, "**/*.npy"); }, {"no data file matches"}));
}

TEST(FileSearch, AFolderThatIsLeftOutIsNamed) {
  const TempDir dir;
  dir.write("sample.txt", std::string(100, 'a'));
  dir.write("web/2024/b.txt", std::string(1000, 'b'));
  const auto log_for = [](const std::string& paths) {
    return TestRun(
               tiny_config("cpu", {"model.vocab_size=256", "training.dataset=files", "training.dataset_path=" + paths}))
        .log->text;
  };
  const std::string root = dir.path();
  EXPECT_TRUE(mentions(log_for(root), {"Data: 100 tokens", "not read", root + "/web", "/**"}));
  EXPECT_TRUE(mentions(log_for(root + "/*"), {"not read"}));
  for (const std::string& whole : {root + "/**", str("[", root, ", ", root, "/web/2024]")}) {
    EXPECT_TRUE(mentions(log_for(whole), {"Data: 1,100 tokens"}));
    EXPECT_FALSE(mentions(log_for(whole), {"not read"}));
  }
}

TEST(FileSearch, ANoteBesideBareIdsIsNotReadAsIds) {
  const TempDir dir;
  dir.write("train.bin", bytes_of<uint16_t>({1, 2, 3, 4, 5}));
  dir.write("readme.md", "tiny shakespeare, by characters\n");
  EXPECT_TRUE(throws([&] { open_data({.parts = {{{dir.path()}, TokenFormat::kUint16}}}, 4, 50'257, 0); },
                     {"readme.md", "it is text", "*.bin"}));
}

}  // namespace
}  // namespace rhea::test
