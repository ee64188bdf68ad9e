# `trtbuild init best.pt` writes this with the checkpoint's own size, IoU and limit.
model: {ultralytics: best.pt, unpickle: true}

preprocess:
  images: {dtype: uint8, layout: nhwc, channel_order: bgr, letterbox: 640}
postprocess:
  nms: {format: yolov8, score: 0.25, iou: 0.7, limit: 300}

profiles:
  - {batch: [1, 1, 4], frame_height: [240, 720, 1080], frame_width: [320, 1280, 1920]}

data: {images: photos}
precision: fp16
