"""A VQA model: the product of a GRU's reading of the question and a weighted mean of the regions."""

from dataclasses import dataclass

from torch import nn

from finetune import extending as vil


@dataclass
class ProductConfig(vil.WordModelConfig):
    width: int = 512


class Product(vil.WordModel):
    config_type = ProductConfig

    def build(self):
        self.build_reader(nn.GRU, self.config.width)
        self.image = nn.Linear(self.extractor.feature_width, self.config.width)
        return self.config.width, self.config.width

    def encode(self, text, regions):
        question = self.read_to_end(text)
        rows = self.image(regions.features.to(question.dtype))  # the regions of all images, end to end
        image, attention = vil.pooled(rows, rows.mean(1, keepdim=True), regions.layout.grid)
        return vil.Encoded(fused=question * image, hidden=(question * image).relu(), attention=attention)
