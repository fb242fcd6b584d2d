"""Small detectors of the families that are guessed from their shapes. Each decodes itself as the family's demo does."""

from tests.compiler.heads.toys import HEIGHT, WIDTH, Toy, cells, corners, rows, torch

FACE_ANCHORS = ((4, 5, 8, 10, 13, 16), (23, 29, 43, 55, 73, 105), (146, 217, 231, 300, 335, 433))
TINY_ANCHORS = ((10, 14, 23, 27, 37, 58), (81, 82, 135, 169, 344, 319))
FASTEST_ANCHORS = ((12.64, 19.39, 37.88, 51.48, 55.71, 138.31), (126.91, 78.23, 131.57, 214.55, 279.92, 258.87))


def raw(toy, maps):
    return [one for level in maps for one in level]


def decoded(toy, maps):
    return torch.cat(toy.decode(maps), -1)


def runs(feature_map, anchors):
    """[batch, anchors, cells, channels]"""
    return feature_map.reshape(feature_map.shape[0], anchors, -1, feature_map[0, 0].numel()).transpose(2, 3)


def pairs(sizes):
    return torch.tensor(sizes).float().reshape(-1, 1, 2)


def points(offsets, origin, unit):
    return torch.cat([origin + one * unit for one in offsets.split(2, -1)], -1)


def toy_of(biases, decode, ending, **options):
    """`decode` gives corners, scores and perhaps keypoints, each as [batch, anchors, cells, channels]."""
    toy = Toy(biases, lambda *level: [part.flatten(1, 2) for part in decode(*level)], ending, **options)
    toy.truth = lambda x: toy.decode(toy.maps(x))[:2]
    return toy


def scrfd(ending):
    def decode(at, stride, scores, box, marks):
        ltrb, corner = runs(box, 2) * stride, cells(box) * stride
        xyxy = torch.cat([corner - ltrb[..., :2], corner + ltrb[..., 2:]], -1)
        return xyxy, runs(scores, 2).sigmoid(), points(runs(marks, 2), corner, stride)

    return toy_of([[-4] * 2, [2] * 8, [0] * 20], decode, ending)


def yunet(ending, power=1):
    def decode(at, stride, classes, objectness, box, marks):
        xyxy = corners((cells(box) + runs(box, 1)[..., :2]) * stride, runs(box, 1)[..., 2:].exp() * stride)
        scores = (runs(classes, 1).sigmoid() * runs(objectness, 1).sigmoid()) ** power
        return xyxy, scores, points(runs(marks, 1), cells(box) * stride, stride)

    return toy_of([[1], [-6], [0.5] * 4, [0] * 10], decode, ending)


def retinaface(ending, sides=((16, 32), (64, 128), (256, 512))):
    def decode(at, stride, box, scores, marks):
        prior, centre, t = torch.tensor(sides[at]).float()[:, None, None], (cells(box) + 0.5) * stride, runs(box, 2)
        xyxy = corners(centre + 0.1 * t[..., :2] * prior, (0.2 * t[..., 2:]).exp() * prior)
        return xyxy, runs(scores, 2).softmax(-1)[..., 1:], points(runs(marks, 2), centre, 0.1 * prior)

    return toy_of([[0] * 8, [2, -2] * 2, [0] * 20], decode, ending, strides=(8, 16, 32)[: len(sides)])


def blazeface(ending):
    def decode(at, stride, scores, box):
        centre, t = (cells(box) + 0.5) * stride, runs(box, 2)
        return corners(centre + t[..., :2], t[..., 2:4]), runs(scores, 2).sigmoid(), points(t[..., 4:], centre, 1)

    return toy_of([[-4] * 2, ([0, 0, 20, 20] + [0] * 14) * 2], decode, ending, strides=(8, 16))


def peaks(heat):
    return heat * (torch.nn.functional.max_pool2d(heat, 3, 1, 1) == heat)


def centernet(ending):
    def decode(at, stride, heat, size, offset):
        return corners(cells(heat) + runs(offset, 1), runs(size, 1)) * stride, runs(peaks(heat.sigmoid()), 1)

    return toy_of([[-4] * 2, [5] * 2, [0.5] * 2], decode, ending, strides=(4,))


def centerface(ending):
    def decode(at, stride, heat, size, offset, marks):
        sizes = runs(size, 1).flip(-1).exp() * stride
        xyxy = corners((cells(heat) + runs(offset, 1).flip(-1) + 0.5) * stride, sizes)
        return (
            xyxy,
            runs(heat, 1).sigmoid(),
            points(runs(marks, 1)[..., [1, 0, 3, 2, 5, 4, 7, 6, 9, 8]], xyxy[..., :2], sizes),
        )

    return toy_of([[-4], [2] * 2, [0] * 2, [0.5] * 10], decode, ending, strides=(4,))


def yolov5_boxes(t, grid, stride, anchors):
    return corners((grid + 2 * t[..., :2].sigmoid() - 0.5) * stride, (2 * t[..., 2:4].sigmoid()) ** 2 * anchors)


def yolov5_face(ending, anchors=FACE_ANCHORS):
    def decode(at, stride, one):
        t, sizes = runs(one, 3), pairs(anchors[at])
        scores = t[..., 4:5].sigmoid() * t[..., 15:].sigmoid()
        return yolov5_boxes(t, cells(one), stride, sizes), scores, points(t[..., 5:15], cells(one) * stride, sizes)

    return toy_of([([0] * 4 + [-5] + [0] * 10 + [4]) * 3], decode, ending)


def yolov7_face(ending):
    def decode(at, stride, first, second):
        t = runs(torch.cat([first, second], 1), 3)
        marks = [
            ((2 * one[..., :2] - 0.5 + cells(first)) * stride, one[..., 2:].sigmoid())
            for one in t[..., 6:].split(3, -1)
        ]
        xyxy = yolov5_boxes(t, cells(first), stride, pairs(FACE_ANCHORS[at]))
        return xyxy, t[..., 4:5].sigmoid() * t[..., 5:6].sigmoid(), torch.cat([*sum(marks, ())], -1)

    biases = ([0] * 4 + [-5, 4] + [0] * 15) * 3
    return toy_of([biases[:18], biases[18:]], decode, ending)


def yolov8_face(ending):
    def decode(at, stride, box, scores, marks):
        ltrb, centre = rows(box).reshape(1, 1, -1, 4, 16).softmax(-1) @ torch.arange(16.0), cells(box) + 0.5
        parts = [
            ((2 * one[..., :2] + cells(box)) * stride, one[..., 2:].sigmoid()) for one in runs(marks, 1).split(3, -1)
        ]
        xyxy = torch.cat([centre - ltrb[..., :2], centre + ltrb[..., 2:]], -1) * stride
        return xyxy, runs(scores, 1).sigmoid(), torch.cat([*sum(parts, ())], -1)

    return toy_of([[1] * 64, [-5], [0] * 15], decode, ending)


def yolo_fastest(ending):
    def decode(at, stride, box, objectness, classes):
        xyxy = yolov5_boxes(runs(box, 3), cells(box), stride, pairs(FASTEST_ANCHORS[at]))
        return xyxy, runs(objectness, 3).sigmoid() * runs(classes, 1).softmax(-1)

    return toy_of([[0] * 12, [-5] * 3, [0] * 3], decode, ending, strides=(16, 32))


def fastestdet(ending):
    def decode(at, stride, objectness, box, classes):
        t = runs(box, 1)
        xyxy = corners((cells(box) + t[..., :2].tanh()) * stride, t[..., 2:].sigmoid() * torch.tensor([WIDTH, HEIGHT]))
        return xyxy, runs(objectness, 1).sigmoid() ** 0.6 * runs(classes, 1).softmax(-1) ** 0.4

    return toy_of([[-5], [0] * 4, [0] * 5], decode, ending, strides=(16,))


def tiny_darknet(ending):
    def decode(at, stride, one):
        t = runs(one, 3)
        xyxy = corners((cells(one) + t[..., :2].sigmoid()) * stride, t[..., 2:4].exp() * pairs(TINY_ANCHORS[at]))
        return xyxy, t[..., 4:5].sigmoid() * t[..., 5:].sigmoid()

    return toy_of([([0] * 4 + [-5, -1, -1]) * 3], decode, ending, strides=(16, 32))


def tensorflow_ssd(ending):
    """Three priors on the finest grid and six on the others, with y first, and a sigmoid beside an unused class 0."""
    scales = (0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1.0)

    def decode(at, stride, box, scores):
        shapes = [(scales[at], ratio) for ratio in (1, 2, 0.5, 3, 1 / 3)] + [((scales[at] * scales[at + 1]) ** 0.5, 1)]
        shapes = shapes if at else [(0.1, 1), (0.2, 2), (0.2, 0.5)]
        frame, t = torch.tensor([WIDTH, HEIGHT]), runs(box, len(shapes))[..., [1, 0, 3, 2]]
        priors = pairs([(scale * ratio**0.5, scale / ratio**0.5) for scale, ratio in shapes]) * frame
        centre = (cells(box) + 0.5) / torch.tensor([int(box.shape[3]), int(box.shape[2])]) * frame
        xyxy = corners(centre + t[..., :2] / 10 * priors, (t[..., 2:] / 5).exp() * priors)
        return xyxy, runs(scores, len(shapes))[..., 1:].sigmoid()

    toy = toy_of([[0] * 24, [3, -4, -4] * 6], decode, ending, strides=(4, 8, 16, 32, 64, 128))
    for branch in toy.branches[0]:
        branch.weight.data, branch.bias.data = branch.weight.data.chunk(2)[0], branch.bias.data.chunk(2)[0]
    return toy
