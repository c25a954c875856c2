"""Draw examples/sample.png, a bakery on a sunny street: `python examples/draw_sample.py`."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT = 800, 400  # At 2:1, SmolVLM cuts a picture into 4 by 2 tiles and adds an overview.
SCALE = 3  # Drawn larger and then reduced, because Pillow does not smooth the edges of shapes.
GROUND = 340
CREAM, RED, WOOD, GLASS, CRUST = "#fff6e3", "#d6504a", "#5d3a26", "#d8eef5", "#d3923f"


class Canvas:
    """Shapes by left, top, right and bottom, in pixels of the finished picture."""

    def __init__(self, colour: str) -> None:
        self.image = Image.new("RGB", (WIDTH * SCALE, HEIGHT * SCALE), colour)
        self.draw = ImageDraw.Draw(self.image)

    def box(self, colour: str, *edges: int, radius: int = 0) -> None:
        self.draw.rounded_rectangle([edge * SCALE for edge in edges], radius * SCALE, colour)

    def oval(self, colour: str, *edges: int) -> None:
        self.draw.ellipse([edge * SCALE for edge in edges], colour)

    def disc(self, colour: str, x: int, y: int, radius: int) -> None:
        self.oval(colour, x - radius, y - radius, x + radius, y + radius)

    def label(self, colour: str, x: int, y: int, size: int, words: str) -> None:
        font = ImageFont.load_default(size * SCALE)
        self.draw.text((x * SCALE, y * SCALE), words, colour, font, anchor="mm", stroke_width=SCALE)


def draw_street(canvas: Canvas) -> None:
    canvas.disc("#ffe9a3", 90, 80, 52)
    canvas.disc("#ffcd3c", 90, 80, 40)
    canvas.box("white", 630, 62, 750, 92, radius=15)
    canvas.disc("white", 674, 62, 24)
    canvas.disc("white", 708, 66, 18)
    canvas.oval("#a9d68f", -160, 270, 320, 460)
    canvas.oval("#a9d68f", 500, 285, 960, 460)
    canvas.box("#ddd5c7", 0, GROUND, WIDTH, 374)
    canvas.box("#7d828c", 0, 374, WIDTH, HEIGHT)


def draw_tree(canvas: Canvas, x: int) -> None:
    canvas.box("#7b5234", x - 10, 240, x + 10, GROUND)
    canvas.disc("#3f8f4f", x - 36, 228, 42)
    canvas.disc("#3f8f4f", x + 36, 228, 42)
    canvas.disc("#4fa35c", x, 192, 52)


def draw_shop(canvas: Canvas) -> None:
    canvas.box("#f3d5a5", 200, 66, 560, GROUND)
    canvas.box("#a5483a", 186, 50, 574, 72, radius=6)
    canvas.box(WOOD, 240, 88, 520, 154, radius=10)
    canvas.label(CREAM, 380, 121, 54, "BAKERY")

    canvas.box(WOOD, 222, 200, 430, 316)
    canvas.box(GLASS, 228, 200, 424, 310)
    for shelf in (262, 304):
        canvas.box(WOOD, 228, shelf, 424, shelf + 6)
        for left in (240, 301, 362):
            canvas.box(CRUST, left, shelf - 24, left + 50, shelf, radius=11)
            for cut in (12, 23, 34):
                canvas.box(CREAM, left + cut, shelf - 21, left + cut + 3, shelf - 11, radius=1)

    canvas.box("#2f7f86", 456, 200, 536, GROUND)
    canvas.box(GLASS, 468, 222, 524, 276, radius=4)
    canvas.disc("#ffcd3c", 468, 292, 4)

    for stripe, left in enumerate(range(193, 567, 34)):
        colour = CREAM if stripe % 2 else RED
        canvas.box(colour, left, 168, left + 34, 196)
        canvas.disc(colour, left + 17, 196, 17)


def main() -> None:
    canvas = Canvas("#b5e0f7")
    draw_street(canvas)
    draw_tree(canvas, 680)
    draw_shop(canvas)
    canvas.image.reduce(SCALE).save(Path(__file__).with_name("sample.png"), optimize=True)


if __name__ == "__main__":
    main()
