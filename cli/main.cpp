// The rhea program. Exit status: 0 done, 2 bad configuration or input, 1 anything else.
#include "program.h"

int main(int argc, char** argv) {
  rhea::cli::run_program({argv + 1, argv + argc});
  return 0;
}
