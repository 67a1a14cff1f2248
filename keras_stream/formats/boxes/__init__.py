"""COCO, Pascal VOC and YOLO annotations."""
