# The public API. `lazy_loader` reads this file at run time, and requires relative imports.
# In a stub, only `name as name` counts as exported.
from . import pacs as pacs
from .api.backbones import backbones as backbones
from .api.calibrate import calibrate as calibrate
from .api.check import check as check
from .api.common.embeddings import Embeddings as Embeddings
from .api.common.scoring import Evaluation as Evaluation
from .api.compare import compare as compare
from .api.cross_validation.report import Comparison as Comparison
from .api.demo import demo as demo
from .api.discover import Discovery as Discovery
from .api.discover import discover as discover
from .api.doctor import doctor as doctor
from .api.download import download as download
from .api.embed import embed as embed
from .api.evaluate import evaluate as evaluate
from .api.label import Labels as Labels
from .api.label import label as label
from .api.model import Model as Model
from .api.model import load as load
from .api.predict import predict as predict
from .api.train import train as train
from .io.images import read_image as read_image
from .server.main import serve as serve
from .utils.errors import Refusal as Refusal
from .utils.errors import Unreadable as Unreadable
from .viewer.main import review as review
