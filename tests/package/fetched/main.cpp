#include <iostream>
#include <string>

std::string complete(const std::string& folder, const std::string& prompt);

int main(int /*argc*/, char** argv) { std::cout << complete(argv[1], argv[2]) << '\n'; }
