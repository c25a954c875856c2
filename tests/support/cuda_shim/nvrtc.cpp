// libnvrtc: compiles the kernels' own source with the host's C++ compiler, with this folder's ptx.cuh for theirs.
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <sstream>
#include <string>

#include "shim.h"

struct Program {
    std::string source, log, image;
    std::map<std::string, std::string> headers;
};

static std::string contents(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

extern "C" const char* nvrtcGetErrorString(int) { return "NVRTC_ERROR_COMPILATION"; }
API nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, 0; }

static const std::vector<int> CAPABILITIES = {75, 80, 86, 89, 90};
API nvrtcGetNumSupportedArchs(int* count) { return *count = CAPABILITIES.size(), 0; }
API nvrtcGetSupportedArchs(int* out) { return std::copy(CAPABILITIES.begin(), CAPABILITIES.end(), out), 0; }

API nvrtcCreateProgram(Program** program, const char* source, const char*, int count, const char** headers, const char** names) {
    *program = new Program{source};
    for (int index = 0; index < count; index++) (*program)->headers[names[index]] = headers[index];
    return 0;
}

API nvrtcCompileProgram(Program* program, int count, const char** options) {
    constexpr int NVRTC_ERROR_COMPILATION = 6;
    std::string folder = std::filesystem::temp_directory_path() / "shim-XXXXXX", entries;
    REQUIRE(mkdtemp(folder.data()) && program->headers.erase("ptx.cuh"));
    for (auto& [name, text] : program->headers) {
        std::ofstream(folder + "/" + name) << text;
        std::istringstream lines(text);
        for (std::string line; std::getline(lines, line);) {
            if (line.rfind("#if", 0) == 0 || line.rfind("#e", 0) == 0) entries += line + "\n";
            if (line.rfind("KERNEL(", 0) != 0) continue;
            std::size_t first = line.find(") ") + 2;
            std::string kernel = line.substr(first, line.find('(', first) - first);
            entries += "extern \"C\" { Kernel " + kernel + "_kernel = fibres::describe<" + kernel + ">(\"" + kernel + "\", " + kernel + "); }\n";
        }
    }
    std::ofstream(folder + "/main.cpp") << "#include \"threads.h\"\n" << program->source << entries;
    // Jumps between stacks are what fortified builds forbid. Misaligned vectors are a fault on a card too.
    std::string command = "cd '" + folder + "' && c++ -O1 -shared -fPIC -fno-gnu-unique -fno-strict-aliasing -U_FORTIFY_SOURCE "
                          "-fsanitize=alignment -fsanitize-undefined-trap-on-error -Wl,-Bsymbolic -I'" SHIM_FOLDER "'";
    for (int index = 0; index < count; index++) {
        if (!std::strncmp(options[index], "-arch=sm_", 9)) command += " -D__CUDA_ARCH__=" + std::to_string(10 * std::atoi(options[index] + 9));
        if (!std::strncmp(options[index], "-D", 2) || !std::strncmp(options[index], "-std", 4)) command += std::string(" ") + options[index];
    }
    int status = std::system((command + " main.cpp -o module.so 2>log").c_str());
    program->log = contents(folder + "/log");
    std::string library = contents(folder + "/module.so");
    std::size_t bytes = library.size();
    program->image = std::string((char*)&bytes, sizeof bytes) + library;
    std::filesystem::remove_all(folder);
    note("compile", bytes);
    return status ? NVRTC_ERROR_COMPILATION : 0;
}

API nvrtcGetProgramLogSize(Program* program, std::size_t* bytes) { return *bytes = program->log.size() + 1, 0; }
API nvrtcGetProgramLog(Program* program, char* log) { return std::strcpy(log, program->log.c_str()), 0; }
API nvrtcGetCUBINSize(Program* program, std::size_t* bytes) { return *bytes = program->image.size(), 0; }
API nvrtcGetCUBIN(Program* program, char* image) { return program->image.copy(image, program->image.size()), 0; }
API nvrtcDestroyProgram(Program** program) { return delete *program, 0; }
