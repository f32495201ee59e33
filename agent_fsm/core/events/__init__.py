"""What can happen in a conversation. A journal is a list of these, and everything else is its fold.

The class and field names are the stored format: see `stores/codec.py` before changing one.
"""

from agent_fsm.core.events.base import *  # noqa: F403
from agent_fsm.core.events.deliveries import *  # noqa: F403
from agent_fsm.core.events.inputs import *  # noqa: F403
from agent_fsm.core.events.live import *  # noqa: F403
from agent_fsm.core.events.progress import *  # noqa: F403
from agent_fsm.core.events.workflow import *  # noqa: F403
from agent_fsm.core.values import Approval as Approval
from agent_fsm.core.values import Assignment as Assignment
from agent_fsm.core.values import BranchTask as BranchTask
from agent_fsm.core.values import Deadline as Deadline
from agent_fsm.core.values import MoveRequest as MoveRequest
from agent_fsm.core.values import Omission as Omission
from agent_fsm.core.values import Overrides as Overrides
from agent_fsm.core.values import RequestRecord as RequestRecord
from agent_fsm.core.values import Status as Status
