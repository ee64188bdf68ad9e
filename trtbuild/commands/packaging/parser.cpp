// Reads a trtbuild plan's outputs for DeepStream's nvinfer. Written by `trtbuild package`.

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "nvdsinfer.h"

namespace {

using Layers = std::vector<NvDsInferLayerInfo>;

template <typename Element>
const Element* find(const Layers& layers, const char* name) {
  for (const auto& layer : layers) {
    if (std::strcmp(layer.layerName, name) == 0) return static_cast<const Element*>(layer.buffer);
  }
  return nullptr;
}

// Reads the class names from the label file in this library's folder.
std::vector<std::string> read_labels() {
  Dl_info library{};
  if (!dladdr(reinterpret_cast<void*>(&read_labels), &library)) return {};
  const std::string path = library.dli_fname;
  std::ifstream file(path.substr(0, path.rfind('/') + 1) + "nvinfer_labels.txt");
  std::vector<std::string> labels;
  for (std::string label; std::getline(file, label, ';');) {
    labels.push_back(label.substr(0, label.find_first_of("\r\n")));
  }
  return labels;
}

}  // namespace

// The start of NvDsInferParseDetectionParams, whose own header needs TensorRT's and CUDA's.
struct DetectionParams {
  unsigned int numClassesConfigured;
};

extern "C" bool TrtbuildParseDetections(const Layers& layers, const NvDsInferNetworkInfo& network,
                                        const DetectionParams& params,
                                        std::vector<NvDsInferObjectDetectionInfo>& objects) {
  const auto* count = find<int32_t>(layers, "num_detections");
  const auto* boxes = find<float>(layers, "detection_boxes");
  const auto* scores = find<float>(layers, "detection_scores");
  const auto* classes = find<int32_t>(layers, "detection_classes");
  if (!count || !boxes || !scores || !classes) return false;

  const auto within = [](float value, float side) { return std::min(std::max(value, 0.f), side); };
  for (int32_t row = 0; row < *count; ++row) {
    const float* corners = boxes + 4 * row;
    NvDsInferObjectDetectionInfo object{};
    object.classId = classes[row];
    // nvinfer indexes its own tables by the class.
    if (object.classId >= params.numClassesConfigured) return false;
    object.left = within(corners[0], network.width);
    object.top = within(corners[1], network.height);
    object.width = within(corners[2], network.width) - object.left;
    object.height = within(corners[3], network.height) - object.top;
    object.detectionConfidence = scores[row];
    objects.push_back(object);
  }
  return true;
}

// nvinfer drops a result that has no label, and before DeepStream 9 it may not add one itself.
extern "C" bool TrtbuildParseLogits(const Layers& layers, const NvDsInferNetworkInfo&,
                                    float threshold, std::vector<NvDsInferAttribute>& attributes,
                                    std::string& text) {
  static const auto labels = read_labels();
  if (layers.size() != 1) return false;
  if (labels.size() != layers[0].inferDims.numElements) {
    std::fputs("nvinfer_labels.txt must lie beside the parser, and name each class\n", stderr);
    return false;
  }
  const auto* first = static_cast<const float*>(layers[0].buffer);
  const float* end = first + layers[0].inferDims.numElements;
  const float* best = std::max_element(first, end);
  float sum = 0;
  for (const float* logit = first; logit != end; ++logit) sum += std::exp(*logit - *best);

  NvDsInferAttribute attribute{};
  attribute.attributeValue = best - first;
  attribute.attributeConfidence = 1 / sum;
  if (attribute.attributeConfidence <= threshold) return true;
  const std::string& label = labels[attribute.attributeValue];
  attribute.attributeLabel = strdup(label.c_str());  // nvinfer frees it
  attributes.push_back(attribute);
  text.append(label).append(" ");
  return true;
}
