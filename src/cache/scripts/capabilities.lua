-- What the caller may do to KEYS[1]: 0 too little, else 1 to run the other scripts, plus 2 for SETEX and 4 for EXPIRE.
-- Without acl_check_cmd the commands are run, and Redis refuses their arguments after it has checked the permission.
local key = KEYS[1]
local may = redis.acl_check_cmd or function(...)
  local reply = redis.pcall(...)
  return not (type(reply) == 'table' and reply.err and (reply.err:find("can't") or reply.err:find('NOPERM')))
end
for _, command in ipairs({
  { 'time' }, { 'type', key }, { 'strlen', key }, { 'pttl', key }, { 'getrange', key, '0', '1' }, { 'get', key },
  { 'set', key, '', '?' }, { 'setrange', key, '?', '' }, { 'psetex', key, '?', '' }, { 'pexpire', key, '?' },
  { 'pexpireat', key, '?' },
}) do
  if not may(unpack(command)) then return 0 end
end
return 1 + (may('setex', key, '?', '') and 2 or 0) + (may('expire', key, '?') and 4 or 0)
