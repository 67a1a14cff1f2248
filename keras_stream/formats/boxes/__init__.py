"""COCO, Pascal VOC, YOLO and FiftyOne annotations."""
