from agent_fsm.cli import main

main()
