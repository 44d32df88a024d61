// Steps an ONNX export from C++. It reads one JSON observation a line, and writes one line of outputs for each.
//
//   micromamba create -p ./ort -c conda-forge "onnxruntime-cpp=*=*cpu" nlohmann_json
//   g++ -std=c++17 step_policy.cpp -Iort/include -Iort/include/onnxruntime/core/session -Iort/include/onnxruntime
//       -Lort/lib -Wl,-rpath,ort/lib -lonnxruntime -o step_policy
//   echo '{"state": [0.3, 1.1], "target": [0.2, 0.4]}' | ./step_policy arm-policy
//
// An empty line begins a new episode. A frame is a flat list, of the recorded size.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

using json = nlohmann::json;
using Values = std::vector<double>;
using Tensors = std::map<std::string, Values>;  // by the tensor's name

// Calls `function` with a value of the C++ type that a dtype of policy.json names.
template <typename Function>
auto with_type(const std::string& dtype, Function function) {
  if (dtype == "float32") return function(float{});
  if (dtype == "float64") return function(double{});
  if (dtype == "uint8") return function(uint8_t{});
  if (dtype == "int32") return function(int32_t{});
  if (dtype == "int64") return function(int64_t{});
  if (dtype == "bool") return function(bool{});
  throw std::runtime_error("add the dtype " + dtype + " to with_type");
}

size_t size_of(const json& port) {
  size_t size = 1;
  for (size_t side : port.at("shape")) size *= side;
  return size;
}

class Policy {
 public:
  explicit Policy(const std::string& folder) {
    std::ifstream file(folder + "/policy.json");
    if (!file) throw std::runtime_error("cannot read " + folder + "/policy.json");
    description_ = json::parse(file);
    if (description_.at("format") != "onnx") throw std::runtime_error("export with --format onnx");
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1);
    auto open = [&](const std::string& name) { return Ort::Session(env_, (folder + "/" + name).c_str(), options); };
    whole_ = open(description_.at("model"));
    if (!description_["between"].is_null()) between_ = open(description_["between"].at("model"));
    reset();
  }

  void reset() {
    for (const json& part : description_["state"]) tensors_[part["tensor"]] = Values(size_of(part), 0);
  }

  // Takes flat lists by field name. Gives each output, and `NAME (limited)` for those that have limits.
  json step(const json& observation) {
    for (const json& port : description_["inputs"]) tensors_[port["tensor"]] = input(port, observation);
    for (const json& port : description_["noise"]) tensors_[port["tensor"]] = noise(port, observation);
    Tensors results = run();
    for (const json& part : description_["state"]) tensors_[part["tensor"]] = results[part["next"]];
    json outputs;
    for (json& port : description_["outputs"]) {
      std::string name = port["name"];
      outputs[name] = results[port["tensor"]];
      if (!port["limited"].is_null()) outputs[name + " (limited)"] = results[port["limited"]["tensor"]];
    }
    return outputs;
  }

 private:
  static Values input(const json& port, const json& observation) {
    std::string name = port["name"];
    if (!observation.contains(name) && port.value("optional", false)) return Values(size_of(port), 1);
    if (!observation.contains(name)) throw std::runtime_error("the observation lacks " + name);
    Values values = observation[name];
    bool is_finite = std::all_of(values.begin(), values.end(), [](double it) { return std::isfinite(it); });
    if (values.size() != size_of(port) || !is_finite) {
      throw std::runtime_error(name + " must be " + std::to_string(size_of(port)) + " finite numbers");
    }
    return values;
  }

  // The observation may bring its own noise, to repeat a run.
  Values noise(const json& port, const json& observation) {
    if (observation.contains(port["name"])) return input(port, observation);
    Values values(size_of(port));
    for (double& value : values) {
      value = port["distribution"] == "normal" ? std::normal_distribution<float>()(random_)
                                               : std::uniform_real_distribution<float>()(random_);
    }
    return values;
  }

  // Until a new chunk is due, the smaller model gives the same results.
  bool is_between_chunks() {
    if (!between_) return false;
    for (const json& part : description_["state"]) {
      if (part["countdown"] && tensors_[part["tensor"]][0] < 0.5) return false;
    }
    return true;
  }

  bool between_takes(const json& port) const {
    const json& taken = description_["between"]["tensors"];
    return std::find(taken.begin(), taken.end(), port["tensor"]) != taken.end();
  }

  Tensors run() {
    bool is_between = is_between_chunks();
    std::vector<const char*> given, wanted;
    std::vector<Ort::Value> inputs;
    for (const char* group : {"inputs", "noise", "state"}) {
      for (const json& port : description_[group]) {
        if (is_between && !between_takes(port)) continue;
        given.push_back(text(port["tensor"]));
        inputs.push_back(tensor(port));
      }
    }
    std::vector<std::string> dtypes;
    auto want = [&](const json& port, const char* key) {
      wanted.push_back(text(port[key]));
      dtypes.push_back(port["dtype"]);
    };
    for (json& port : description_["outputs"]) {
      want(port, "tensor");
      if (!port["limited"].is_null()) want(port["limited"], "tensor");
    }
    for (const json& part : description_["state"]) want(part, "next");
    Ort::Session& session = is_between ? *between_ : *whole_;
    auto found = session.Run({}, given.data(), inputs.data(), given.size(), wanted.data(), wanted.size());
    Tensors results;
    for (size_t index = 0; index < found.size(); ++index) {
      results[wanted[index]] = with_type(dtypes[index], [&](auto zero) {
        const auto* first = found[index].GetTensorData<decltype(zero)>();
        return Values(first, first + found[index].GetTensorTypeAndShapeInfo().GetElementCount());
      });
    }
    return results;
  }

  Ort::Value tensor(const json& port) {
    std::vector<int64_t> shape = port["shape"];
    shape.insert(shape.begin(), 1);
    return with_type(port["dtype"], [&](auto zero) {
      using Type = decltype(zero);
      Ort::Value value = Ort::Value::CreateTensor<Type>(allocator_, shape.data(), shape.size());
      const Values& values = tensors_[port["tensor"]];
      std::copy(values.begin(), values.end(), value.GetTensorMutableData<Type>());
      return value;
    });
  }

  static const char* text(const json& value) { return value.get_ref<const std::string&>().c_str(); }

  Ort::Env env_;
  Ort::AllocatorWithDefaultOptions allocator_;
  std::optional<Ort::Session> whole_, between_;
  json description_;
  Tensors tensors_;  // the latest observation, noise and state
  std::mt19937 random_{std::random_device{}()};
};

int main(int count, char** arguments) {
  if (count != 2) {
    std::cerr << "usage: step_policy EXPORT_FOLDER < observations.jsonl\n";
    return 2;
  }
  try {
    Policy policy(arguments[1]);
    for (std::string line; std::getline(std::cin, line);) {
      if (line.empty()) {
        policy.reset();
      } else {
        std::cout << policy.step(json::parse(line)) << std::endl;
      }
    }
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
}
